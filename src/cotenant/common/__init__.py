"""Helpers that every other package may use, and that know nothing of GPUs or Kubernetes.

Here are the error types, paths, retries, safe reading and writing of files, validation of users'
input, text formatting, and the table reader (`tables`).
"""
