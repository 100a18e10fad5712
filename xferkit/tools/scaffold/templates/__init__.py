"""What `xferkit new-plugin` copies, with words such as @NAME@ filled in."""
