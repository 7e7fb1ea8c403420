"""What happens to a checkpoint's folder: publishing, amending, copying, recovery and pruning."""
