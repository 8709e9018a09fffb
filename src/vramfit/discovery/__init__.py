"""Scripts, containers and manifests as the `Command`s that they would run."""
