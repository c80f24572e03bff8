package etcdutil

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestSnapshotVerifier_AcceptsEveryWriteSize(t *testing.T) {
	database := make([]byte, 1024)
	_, _ = rand.NewChaCha8([32]byte{}).Read(database)
	binary.LittleEndian.PutUint32(database[boltMagicOffset:], boltMagic)
	digest := sha256.Sum256(database)
	snapshot := slices.Concat(database, digest[:])
	expected := SnapshotFile{Size: int64(len(snapshot)), Digest: hex.EncodeToString(digest[:])}
	for writeSize := 1; writeSize <= len(snapshot); writeSize++ {
		var verifier snapshotVerifier
		for chunk := range slices.Chunk(snapshot, writeSize) {
			testutil.Must(verifier.Write(chunk))
		}
		if file, err := verifier.verifyDigest(); err != nil || file != expected {
			t.Fatalf("writes of %d bytes: got %v and error %v, expected %v", writeSize, file, err, expected)
		}
	}
}
