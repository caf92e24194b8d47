# The auxiliary loss at the high learning rate. The paper tries balancer.alpha = 0.05, 0.1 and 0.5.
# Inferred: alpha is Megatron's moe_aux_loss_coeff.
extends: high-lr
balancer: {name: aux_loss, alpha: 0.1}
