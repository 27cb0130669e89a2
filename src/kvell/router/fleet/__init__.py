"""Replicas that Ray Serve places and restarts, for the proxy to route to. docs/fleet.md describes the command."""
