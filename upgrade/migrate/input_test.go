package migrate

import (
	"bytes"
	"compress/gzip"
	"errors"
	"os"
	"path/filepath"
	"testing"
	"time"

	bolt "go.etcd.io/bbolt"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/internal/etcddb"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

func TestViewSnapshot(t *testing.T) {
	scratch := testutil.Must(etcddb.CreateScratchFile(t.TempDir()))
	defer scratch.Close()
	testutil.NoError(t, scratch.Update(func(tx *bolt.Tx) error {
		_, err := tx.CreateBucket(etcddb.BucketKeys)
		return err
	}))
	var plain, compressed bytes.Buffer
	testutil.NoError(t, scratch.WriteSnapshot(t.Context(), &plain, testutil.Must(scratch.Stat()).Size()))
	compressor := gzip.NewWriter(&compressed)
	testutil.Must(compressor.Write(plain.Bytes()))
	testutil.NoError(t, compressor.Close())
	corrupt := bytes.Clone(plain.Bytes())
	corrupt[len(corrupt)/2]++

	for name, test := range map[string]struct {
		content    []byte
		isModified bool
		expected   error
	}{
		"uncompressed":        {content: plain.Bytes()},
		"compressed":          {content: compressed.Bytes()},
		"corrupt":             {content: corrupt, expected: etcdutil.ReasonBadSnapshot},
		"modified while read": {content: plain.Bytes(), isModified: true, expected: datastore.ReasonSourceChanged},
	} {
		path := filepath.Join(t.TempDir(), "etcd.db")
		testutil.NoError(t, os.WriteFile(path, test.content, 0o400))
		var hasKeyBucket bool
		err := viewSnapshot(t.Context(), path, func(_ *etcddb.ScratchFile, tx *bolt.Tx) error {
			if hasKeyBucket = tx.Bucket(etcddb.BucketKeys) != nil; test.isModified {
				return os.Chtimes(path, time.Time{}, time.Now().Add(time.Hour))
			}
			return nil
		})
		if !errors.Is(err, test.expected) || (err == nil && !hasKeyBucket) {
			t.Errorf("%s: got %v, expected %v; read the database: %t", name, err, test.expected, hasKeyBucket)
		}
		if !bytes.Equal(test.content, testutil.Must(os.ReadFile(path))) {
			t.Errorf("%s: the snapshot has changed", name)
		}
	}
}
