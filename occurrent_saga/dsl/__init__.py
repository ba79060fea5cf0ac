"""Four builders of one kind of value. Imports only the model."""
