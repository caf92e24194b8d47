# The Small model with 10 of 768 experts.
extends: small-top3
megatron:
  moe_router_topk: 10
