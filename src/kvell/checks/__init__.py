"""What a user can run to check the promises on their own machine: exactness, and speed beside its limits."""
