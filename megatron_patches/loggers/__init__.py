"""Write each step to the run folder, the console, wandb and TensorBoard."""
