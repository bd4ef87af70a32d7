{
  "qshield_keyring": 1,
  "primary": "7496859293430ed1",
  "keys": [
    {
      "id": "42dcbfe271882e46",
      "algorithm": "Ed25519",
      "state": "classical",
      "added": 1798283912,
      "key": "MC4CAQAwBQYDK2VwBCIEIKjvVGRPZDqLAzDGTNhwf5WMFv9IoquAPOZaNVjcI0zb"
    },
    {
      "id": "5c170e4f6ec18b53",
      "algorithm": "MLDSA65-Ed25519-SHA512",
      "state": "hybrid",
      "added": 1798283912,
      "key": "MFECAQAwCgYIKwYBBQUHBjAEQBPBYOs77MY0v4UzxonVvZ5WbDUNhZ24lVtaxDYZra4vr84wKy+0ZmrmEk6iLkjV/qJHTUaQgL4pAyfzi7iAZF8="
    },
    {
      "id": "2d4ca824e81e3974",
      "algorithm": "SLH-DSA-SHA2-128s",
      "state": "post-quantum",
      "added": 1798283912,
      "key": "MFICAQAwCwYJYIZIAWUDBAMUBEALPDd3OGZUSqNn1r+eHdT39+f94FaJxnAjdZfpRLO5NZPjsGYeu962lmJtZkBWgNTVkIk3A4fsUuE+BVDgUbjW"
    },
    {
      "id": "7496859293430ed1",
      "algorithm": "ML-DSA-44",
      "state": "post-quantum",
      "added": 1798283914,
      "key": "MDQCAQAwCwYJYIZIAWUDBAMRBCKAIBsNLSPwbEfEyDA7SFIB6MLLQ+L7dT5ZOEkN8yQsbG8z"
    }
  ]
}
