package manifests_test

import (
	"context"
	"log"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/quorate-go/quorate/internal/testing/e2e/lab"
)

var sharedCluster struct {
	sync.Once
	cluster *lab.Cluster
	err     error
}

// getSharedCluster returns the cluster that all tests share. Each test must leave its nodes powered on.
func getSharedCluster(tb testing.TB) *lab.Cluster {
	tb.Helper()
	sharedCluster.Do(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
		defer cancel()
		sharedCluster.cluster, sharedCluster.err = lab.Boot(ctx,
			lab.Options{Workers: 2, ClusterConfiguration: "encryptionAlgorithm: ECDSA-P256"})
	})
	if sharedCluster.err != nil {
		tb.Fatal(sharedCluster.err)
	}
	return sharedCluster.cluster
}

func TestMain(m *testing.M) {
	code := m.Run()
	if sharedCluster.cluster != nil && sharedCluster.err == nil {
		if err := sharedCluster.cluster.Close(); err != nil {
			log.Fatal(err)
		}
	}
	os.Exit(code)
}
