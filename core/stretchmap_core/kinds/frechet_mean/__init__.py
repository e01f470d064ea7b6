"""The mean of latent points, as the decoder measures distances."""
