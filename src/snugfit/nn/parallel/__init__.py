"""Plans that several processes of `torch.distributed` carry out together."""
