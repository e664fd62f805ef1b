"""What the kernel provides: listeners, processes, descriptors and CPU quotas."""
