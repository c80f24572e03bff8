package datastore

import (
	"encoding/pem"
	"testing"
)

func FuzzCheckPEM(f *testing.F) {
	f.Add([]byte("data"))
	f.Add([]byte("-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n"))
	f.Fuzz(func(t *testing.T, data []byte) {
		if err := checkPEM(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: data}), "CERTIFICATE"); err != nil {
			t.Errorf("checkPEM rejected a valid file: %v", err)
		}
		if block, _ := pem.Decode(data); block == nil && checkPEM(data, "CERTIFICATE") == nil {
			t.Error("checkPEM accepted a file without a PEM block")
		}
	})
}
