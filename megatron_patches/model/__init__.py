"""The model families, a folder each, and the layers and the Hugging Face mapping that they share."""
