"""The plugins that ship with xferkit. They use the same public names as any other."""
