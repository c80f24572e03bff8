// Package monitoring serves the Prometheus metrics and the health check of a long-running example.
package monitoring

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/spf13/pflag"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/telemetry"
)

const (
	healthTimeout  = 5 * time.Second
	requestTimeout = 30 * time.Second
)

// AddFlag defines --metrics-address.
func AddFlag() *string {
	return pflag.String("metrics-address", "", "serve /metrics and /healthz at this `host:port`, without authentication")
}

// NewRecorder returns a recorder whose metrics are collected through registerer.
func NewRecorder(registerer prometheus.Registerer, views ...metric.View) (*telemetry.Recorder, error) {
	reader, err := exporter.New(exporter.WithRegisterer(registerer), exporter.WithoutScopeInfo(), exporter.WithoutTargetInfo())
	if err != nil {
		return nil, err
	}
	provider := metric.NewMeterProvider(metric.WithReader(reader), metric.WithView(views...))
	return telemetry.New(telemetry.Options{MeterProvider: provider})
}

// Serve returns a recorder, and serves its metrics and the result of checkHealth at address until ctx ends.
// It serves nothing if address is empty or "0".
func Serve(ctx context.Context, address string, checkHealth func(context.Context) error) (*telemetry.Recorder, error) {
	if address == "" || address == "0" {
		return telemetry.New(telemetry.Options{})
	}
	if _, _, err := net.SplitHostPort(address); err != nil {
		return nil, cli.Usagef("--metrics-address must have the form host:port or :port, got %q", address)
	}
	recorder, err := NewRecorder(prometheus.DefaultRegisterer)
	if err != nil {
		return nil, err
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return nil, fmt.Errorf("--metrics-address: %w", err)
	}
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.Handler())
	mux.Handle("GET /healthz", NewHealthHandler(checkHealth))
	server := &http.Server{Handler: mux, ReadTimeout: requestTimeout, WriteTimeout: requestTimeout}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() {
		if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
			fmt.Fprintln(os.Stderr, "error: --metrics-address:", err)
		}
	}()
	fmt.Fprintf(os.Stderr, "serving /metrics and /healthz at http://%s\n", listener.Addr())
	return recorder, nil
}

// NewHealthHandler responds with status 200 if checkHealth returns nil, and otherwise with 503 and the error.
func NewHealthHandler(checkHealth func(context.Context) error) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		ctx, cancel := context.WithTimeout(request.Context(), healthTimeout)
		defer cancel()
		if err := checkHealth(ctx); err != nil {
			// upgrade.Error redacts credentials.
			http.Error(w, (&upgrade.Error{Cause: err}).Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
}
