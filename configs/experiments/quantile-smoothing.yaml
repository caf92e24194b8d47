# Quantile balancing with a moving average of the bias; balancer.rho=0 is the main run's rule.
extends: small-top3                    # inferred
balancer: {name: quantile, rho: 0.9}   # rho is not given
