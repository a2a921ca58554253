"""Every private or version-dependent use of torch and Lightning."""
