// Package archive_test tests the archive against SeaweedFS, and against Debian's age and zstd.
package archive_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/datastore/archive/s3"
	"github.com/quorate-go/quorate/internal/testing/archivetest"
	"github.com/quorate-go/quorate/internal/testing/e2e/s3server"
	"github.com/quorate-go/quorate/internal/testing/etcdtest"
	"github.com/quorate-go/quorate/internal/testing/testbin"
	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
)

const partSize = 16 << 20

var plaintextOptions = archive.WriterOptions{Source: "test", Plaintext: true, TakeoverDelay: -1}

func TestS3(t *testing.T) {
	t.Parallel()
	server := s3server.Start(t)
	t.Run("Store", func(t *testing.T) {
		archivetest.RunStoreTests(t, server.Open(t, "store/with a space+plus"), 0, 1000, partSize, partSize+1)
		for upload := range server.NewClient(t).ListIncompleteUploads(t.Context(), s3server.Bucket, "", true) {
			t.Errorf("a failed Create left the multipart upload %+v", upload)
		}
	})
	t.Run("Misconfiguration", func(t *testing.T) { testMisconfiguration(t, server) })
}

func TestS3_Long(t *testing.T) {
	server := s3server.Start(t)
	t.Run("ConcurrentWriters", func(t *testing.T) { testConcurrentWriters(t, server.Open(t, "writers")) })
	t.Run("LongLog", func(t *testing.T) { testLongLog(t, server) })
	t.Run("ExampleSurvivesOutage", func(t *testing.T) { testExampleSurvivesOutage(t, server) })
}

func testMisconfiguration(t *testing.T, server *s3server.Server) {
	wrongKey := server.Config()
	wrongKey.Credentials = credentials.NewStaticV4(s3server.AccessKey, "wrong-secret", "")
	for expectedHint, store := range map[string]archive.Store{
		"create the bucket":     testutil.Must(s3.New("s3://absent/prefix", server.Config())),
		"check the credentials": testutil.Must(s3.New(s3server.FormatLocation("prefix"), wrongKey)),
	} {
		_, err := archive.OpenWriter(t.Context(), store, plaintextOptions)
		if !errors.Is(err, archive.ReasonUnavailable) || !strings.Contains(upgrade.AsError(err).Hint, expectedHint) ||
			upgrade.ClassOf(err) != upgrade.Failed || strings.Contains(err.Error(), "wrong-secret") {
			t.Errorf("expected the hint %q, got %v", expectedHint, err)
		}
	}
}

func writeBase(ctx context.Context, writer *archive.Writer, revision int64) error {
	_, err := writer.WriteBase(ctx, func(output io.Writer) (archive.BaseInfo, error) {
		_, err := fmt.Fprint(output, "base ", revision)
		return archive.BaseInfo{Revision: revision}, err
	})
	return err
}

func appendRecord(ctx context.Context, writer *archive.Writer, data string) error {
	return writer.Append(ctx, []archive.Record{{Revision: writer.Head().Revision + 1, Time: time.Now(), Data: []byte(data)}}, nil)
}

func readRecords(tb testing.TB, a archive.Archive) map[int64]string {
	tb.Helper()
	point, err := a.Select(tb.Context(), archive.Target{})
	testutil.NoError(tb, err)
	records := map[int64]string{}
	for record, err := range point.Records(tb.Context()) {
		testutil.NoError(tb, err)
		records[record.Revision] = string(record.Data)
	}
	return records
}

// Writers keep replacing each other. The archive must hold exactly the acknowledged records.
func testConcurrentWriters(t *testing.T, store archive.Store) {
	ctx := t.Context()
	first := testutil.Must(archive.OpenWriter(ctx, store, plaintextOptions))
	testutil.NoError(t, writeBase(ctx, first, 1))
	var lock sync.Mutex
	acknowledged, fencedCount := map[int64]string{}, 0
	var writers sync.WaitGroup
	for id := range 3 {
		writers.Go(func() {
			for range 5 {
				writer, err := archive.OpenWriter(ctx, store, plaintextOptions)
				for i := 0; i < 5 && err == nil; i++ {
					data := fmt.Sprint(id, "-", rand.Int())
					if err = appendRecord(ctx, writer, data); err == nil {
						lock.Lock()
						if other, exists := acknowledged[writer.Head().Revision]; exists {
							t.Errorf("both %s and %s were acknowledged for one revision", other, data)
						}
						acknowledged[writer.Head().Revision] = data
						lock.Unlock()
					}
				}
				if err != nil {
					archivetest.ExpectError(t, "a replaced writer", archive.ReasonOtherWriter, err)
					lock.Lock()
					fencedCount++
					lock.Unlock()
				}
			}
		})
	}
	writers.Wait()
	archivetest.ExpectError(t, "the first writer", archive.ReasonOtherWriter, appendRecord(ctx, first, "stale"))
	t.Logf("%d records were acknowledged, and %d writers were rejected", len(acknowledged), fencedCount)
	testutil.ExpectEqual(t, "records", acknowledged, readRecords(t, archive.Archive{Store: store}))
	testutil.Must(archive.Archive{Store: store}.Verify(ctx))
}

// The log spans two directories, and Prune deletes a full one while the writer continues.
func testLongLog(t *testing.T, server *s3server.Server) {
	ctx, a := t.Context(), archive.Archive{Store: server.Open(t, "long")}
	writer := testutil.Must(archive.OpenWriter(ctx, a.Store, plaintextOptions))
	testutil.NoError(t, writeBase(ctx, writer, 1))
	for range 1010 {
		testutil.NoError(t, appendRecord(ctx, writer, "old"))
	}
	testutil.ExpectEqual(t, "records", 1010, len(readRecords(t, a)))
	testutil.NoError(t, writeBase(ctx, writer, 1011))
	var pruner sync.WaitGroup
	pruner.Go(func() {
		if result, err := a.Prune(ctx, archive.Retention{BaseCount: 1}); err != nil || result.DeletedEntries != 1012 {
			t.Errorf("expected 1012 deleted entries, got %+v and error %v", result, err)
		}
	})
	for range 10 {
		testutil.NoError(t, appendRecord(ctx, writer, "new"))
	}
	pruner.Wait()
	testutil.ExpectEqual(t, "last good revision", 1021, testutil.Must(a.Verify(ctx)).LastGood.Revision)
	objectCount := 0
	for object := range server.NewClient(t).ListObjectsIter(ctx, s3server.Bucket, minio.ListObjectsOptions{Prefix: "long/", Recursive: true}) {
		testutil.NoError(t, object.Err)
		objectCount++
	}
	testutil.ExpectEqual(t, "objects: 11 entries, 2 markers and 1 base", 14, objectCount)
}

func testExampleSurvivesOutage(t *testing.T, server *s3server.Server) {
	cluster, keys, directory := etcdtest.Start(t, etcdtest.Options{Size: 1}), generateKeys(t), t.TempDir()
	program, client := testbin.Example(t, "backup"), cluster.Client()
	env := server.Serve(t, testutil.Must(net.Listen("tcp", "127.0.0.1:0")))
	newCommand := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(t.Context(), program, append(args, "--archive", s3server.FormatLocation("example"))...)
		cmd.Dir, cmd.Env, cmd.SysProcAttr = directory, env, testutil.NewParentDeathAttributes()
		return cmd
	}
	log := testutil.Must(os.Create(filepath.Join(directory, "log")))
	defer log.Close()
	waitForOutput := func(expected string) {
		t.Helper()
		etcdtest.WaitUntil(t, "the output "+expected, func(context.Context) error {
			if output := testutil.Must(os.ReadFile(log.Name())); !bytes.Contains(output, []byte(expected)) {
				return fmt.Errorf("got:\n%s", output)
			}
			return nil
		})
	}
	putKey := func() int64 { return testutil.Must(client.Put(t.Context(), "key", "value")).Header.Revision }

	writer := newCommand("run", "--endpoints", cluster.Endpoints()[0], "--recipient", keys.recipient, "--status-interval", "0s")
	writer.Stdout, writer.Stderr = log, log
	testutil.NoError(t, writer.Start())
	t.Cleanup(func() { _ = writer.Wait() })
	waitForOutput("stored a base")
	waitForOutput(fmt.Sprintf("revision %d is durable", putKey()))
	server.Kill()
	revisionInOutage := putKey()
	waitForOutput("retrying after")
	server.Restart(t)
	waitForOutput(fmt.Sprintf("revision %d is durable", putKey()))

	for _, args := range [][]string{{"verify"}, {"export", "--revision", fmt.Sprint(revisionInOutage), "snapshot.db"}} {
		if output, err := newCommand(append(args, "--identity", keys.identityPath)...).CombinedOutput(); err != nil {
			t.Fatalf("%q: %v\n%s", args, err, output)
		}
	}
	testutil.ExpectEqual(t, "revision", revisionInOutage, etcdtest.ReadSnapshotRevision(t, filepath.Join(directory, "snapshot.db")))
}
