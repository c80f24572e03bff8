// Apiload runs a traffic generator in a pod with its service account, and serves the report as JSON on port 8080.
package main

import (
	"context"
	"encoding/json"
	"log"
	"net/http"
	"os"
	"time"

	"k8s.io/client-go/rest"

	"github.com/quorate-go/quorate/internal/testing/e2e/apiload/traffic"
)

// maxDuration bounds the load if the test does not delete the pod.
const maxDuration = 30 * time.Minute

func main() { log.Fatal(run()) }

func run() error {
	config, err := rest.InClusterConfig()
	if err != nil {
		return err
	}
	generator, err := traffic.New(config, os.Getenv("CONFIG_MAP"))
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxDuration)
	defer cancel()
	go generator.Run(ctx)
	server := http.Server{
		Addr: ":8080", ReadHeaderTimeout: time.Minute,
		Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			_ = json.NewEncoder(w).Encode(generator.Report()) // The test reports a truncated response.
		}),
	}
	return server.ListenAndServe()
}
