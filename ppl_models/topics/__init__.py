"""Topic models: latent Dirichlet allocation, alone or with responses."""
