"""What every operator stands on: dispatch, devices, threads, checks and facts about tensors."""
