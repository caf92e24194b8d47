# Balancers under stress: a constant learning rate of 2.3 times the main run's peak. Vary balancer.
# Not given: the run's length and its warm-up, which stay the main run's.
extends: small-top10
megatron:
  lr: 5.86e-3
  lr_decay_style: constant
