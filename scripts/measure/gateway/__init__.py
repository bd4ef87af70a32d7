"""Measures the gateway beside nginx, HAProxy and Envoy."""
