"""The steps that only the fused modules use."""
