# The Small model under Muon, the optimizer that Qwen trains this architecture with. Vary balancer.
# Not given: the paper names no optimizer. Muon's updates are scaled to AdamW's size, so the rates stay.
extends: small-top3
megatron:
  optimizer: muon
