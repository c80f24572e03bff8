// Package s3server runs SeaweedFS on loopback as the S3 service of a test.
//
//	server := s3server.Start(t)
//	store := server.Open(t, "prefix")
//
// A program in the lab reaches it through [Server.Serve].
package s3server

import (
	"context"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"

	"github.com/quorate-go/quorate/datastore/archive/s3"
	"github.com/quorate-go/quorate/internal/testing/testutil"
)

// The server's only bucket and account.
const (
	Bucket    = "backups"
	AccessKey = "test-access-key"
	SecretKey = "test-secret-key"
	region    = "us-east-1"
)

const (
	accounts = `{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],
	"credentials": [{"accessKey": "` + AccessKey + `", "secretKey": "` + SecretKey + `"}]}]}`
	startTimeout = 3 * time.Minute
)

// Server is a SeaweedFS process with a master, a volume server, a filer and an S3 gateway.
type Server struct {
	// Address is the gateway's host and port. It serves HTTP.
	Address   string
	directory string
	args      []string
	cmd       *exec.Cmd
}

// Start runs a server with an empty bucket until the test ends.
func Start(tb testing.TB) *Server {
	tb.Helper()
	programs, err := Install(tb.Context())
	testutil.NoError(tb, err)
	s := &Server{Address: testutil.ReserveAddress(tb), directory: tb.TempDir()}
	testutil.NoError(tb, os.WriteFile(filepath.Join(s.directory, "accounts.json"), []byte(accounts), 0o600))
	s.args = []string{
		filepath.Join(programs, "weed"), "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1",
		"-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=32",
		"-volume.minFreeSpace=0", "-filer", "-filer.localSocket=filer.sock",
		"-s3", "-s3.config=accounts.json", "-s3.localSocket=s3.sock", "-s3.port.iceberg=0", "-s3.port=" + parsePort(s.Address),
	}
	for _, service := range []string{"master", "volume", "filer", "s3"} {
		if service != "s3" {
			s.args = append(s.args, "-"+service+".port="+parsePort(testutil.ReserveAddress(tb)))
		}
		grpcPort := parsePort(testutil.ReserveAddress(tb))
		s.args = append(s.args, "-"+service+".port.grpc="+grpcPort)
		// No flag moves this socket.
		tb.Cleanup(func() { _ = os.Remove("/tmp/seaweedfs-" + service + "-grpc-" + grpcPort + ".sock") })
	}
	tb.Cleanup(s.Kill)
	s.Restart(tb)
	return s
}

func parsePort(address string) string {
	_, port, _ := net.SplitHostPort(address)
	return port
}

// Kill sends SIGKILL to the server and waits for it to exit.
func (s *Server) Kill() {
	if s.cmd != nil {
		_, _ = s.cmd.Process.Kill(), s.cmd.Wait()
		s.cmd = nil
	}
}

// Restart kills the server if it runs, starts it with its data, and waits until it stores an object.
func (s *Server) Restart(tb testing.TB) {
	tb.Helper()
	s.Kill()
	log, err := os.Create(filepath.Join(s.directory, "log"))
	testutil.NoError(tb, err)
	defer log.Close()
	cmd := exec.Command(s.args[0], s.args[1:]...)
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = s.directory, log, testutil.NewParentDeathAttributes()
	cmd.Env = []string{"HOME=" + s.directory, "TMPDIR=" + s.directory, "WEED_MASTER_VOLUME_GROWTH_COPY_1=1"}
	testutil.NoError(tb, cmd.Start())
	s.cmd = cmd

	client := s.NewClient(tb)
	ctx, cancel := context.WithTimeout(tb.Context(), startTimeout)
	defer cancel()
	err = testutil.Poll(ctx, "SeaweedFS to store an object", 20*time.Second, func(ctx context.Context) error {
		_ = client.MakeBucket(ctx, Bucket, minio.MakeBucketOptions{}) // It exists after a restart.
		// Once it has a volume, the master delays writes until it has run for about 15 seconds. The second write waits for that.
		for range 2 {
			if _, err := client.PutObject(ctx, Bucket, "ready", strings.NewReader("x"), 1, minio.PutObjectOptions{}); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		output, _ := os.ReadFile(log.Name())
		tb.Fatalf("%v\n%s", err, output[max(0, len(output)-8000):])
	}
}

// NewClient returns a client that does not retry.
func (s *Server) NewClient(tb testing.TB) *minio.Client {
	tb.Helper()
	client, err := minio.New(s.Address, &minio.Options{Creds: s.Config().Credentials, Region: region, MaxRetries: 1})
	testutil.NoError(tb, err)
	return client
}

// Config returns the configuration for [s3.New].
func (s *Server) Config() s3.Config {
	return s3.Config{Endpoint: "http://" + s.Address, Credentials: credentials.NewStaticV4(AccessKey, SecretKey, "")}
}

// FormatLocation returns the s3:// URL of prefix in the bucket.
func FormatLocation(prefix string) string { return "s3://" + Bucket + "/" + prefix }

// Open returns the store at prefix in the bucket.
func (s *Server) Open(tb testing.TB, prefix string) *s3.Store {
	tb.Helper()
	store, err := s3.New(FormatLocation(prefix), s.Config())
	testutil.NoError(tb, err)
	return store
}

// Env returns the environment variables with which an example program on this machine uses the server.
func (s *Server) Env() []string { return formatEnv(s.Address) }

func formatEnv(address string) []string {
	return []string{
		"AWS_ENDPOINT_URL_S3=http://" + address, "AWS_ACCESS_KEY_ID=" + AccessKey, "AWS_SECRET_ACCESS_KEY=" + SecretKey,
	}
}

// Serve forwards the connections of listener to the server until the test ends. It returns what [Server.Env] does, for
// the listener's address. In the lab, listen on lab.RouterIP with Cluster.Listen.
func (s *Server) Serve(tb testing.TB, listener net.Listener) []string {
	tb.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			go s.relay(client)
		}
	}()
	return formatEnv(listener.Addr().String())
}

func (s *Server) relay(client net.Conn) {
	defer client.Close()
	server, err := net.Dial("tcp", s.Address)
	if err != nil {
		return
	}
	go func() {
		_, _ = io.Copy(server, client)
		_ = server.Close()
	}()
	_, _ = io.Copy(client, server)
}
