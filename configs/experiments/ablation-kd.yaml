# The derivative term's gain. The paper tries balancer.kd = 0, 3e-3, 6e-3 and 12e-3.
extends: small-top3   # inferred
balancer: {name: id, ki: 6e-3, kd: 12e-3}
