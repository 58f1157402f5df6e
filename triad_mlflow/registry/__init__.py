"""The audit log of model versions: entries, status, approval, promotion and the version page."""
