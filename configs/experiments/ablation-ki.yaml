# The integral term alone. The paper tries balancer.ki = 3e-3, 6e-3 and 9e-3.
extends: small-top3   # inferred
balancer: {name: id, ki: 6e-3, kd: 0}
