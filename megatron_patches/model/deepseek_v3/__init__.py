"""DeepSeek-V3 and Kimi K2: multi-latent attention, dense first layers and an ungated shared expert."""
