"""From what the user gives as a model to a GGUF file on this machine."""

from cluster.models.sources import DEFAULT_MODEL, hub_id, model_name, pull

__all__ = ["DEFAULT_MODEL", "hub_id", "model_name", "pull"]
