{
  "qshield_keyring": 1,
  "primary": "663b295f1f25df55",
  "keys": [
    {
      "id": "b3263c86160ff25d",
      "algorithm": "X25519",
      "state": "retired",
      "added": 1798283912,
      "key": "MC4CAQAwBQYDK2VuBCIEIPhGLeqssQdGRqIUKDvCk0txsT2PMpJEfh740t4zOjpL"
    },
    {
      "id": "288c1d99cfe06230",
      "algorithm": "X-Wing",
      "state": "hybrid",
      "added": 1798283912,
      "key": "MDQCAQAwDQYLKwYBBAGD5i2ByHoEID4h6TPZipSjnnUUQpDWxffkSFiPpalnX50CMx2aC1HA"
    },
    {
      "id": "e38c4931e234951d",
      "algorithm": "MLKEM512",
      "state": "post-quantum",
      "added": 1798283912,
      "key": "MFQCAQAwCwYJYIZIAWUDBAQBBEKAQPsfSJ63ABu7v2TVCnaw3PFiyslZunBlR9GKmlAKY+FA2M4ewlDxdGNk8Skx11tDBViufEfeISMke5sosbpqTX8="
    },
    {
      "id": "08cb295b93fcc794",
      "algorithm": "MLKEM768",
      "state": "post-quantum",
      "added": 1798283912,
      "key": "MFQCAQAwCwYJYIZIAWUDBAQCBEKAQI3hnntm57KPjELcOQPUCEanw2YKu1iXA6sk5+Cur+VwiuyfBb3xNsE86dXV717x+VShl/s6ekR6Wkdn59oh0Po="
    },
    {
      "id": "3964b2dbedd93158",
      "algorithm": "MLKEM1024",
      "state": "post-quantum",
      "added": 1798283912,
      "key": "MFQCAQAwCwYJYIZIAWUDBAQDBEKAQPSv6uNCdMGLgr9ed9nWtDBrLW4DAqMyIO4tuZFCigv9ccZXUTUTmsmS3QKKbAwPblVVshOxlt195e61uFwaN4Q="
    },
    {
      "id": "663b295f1f25df55",
      "algorithm": "X25519HQC3",
      "state": "hybrid",
      "added": 1798283912,
      "key": "MEoCAQAwIwYhKoZIhvcUAb5Ak3qDkwyD5D7GJ4GNE4LUMYTM8iGF+r54BCBmEW64A2EHZaIxJLQ762s+IEsS96vKjvwVeBHHbBJBYQ=="
    }
  ]
}
