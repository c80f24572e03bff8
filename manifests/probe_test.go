package manifests

import (
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
)

func TestRunProbe_UsesProbeMode(t *testing.T) {
	h2cServer := httptest.NewUnstartedServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	h2cServer.Config.Protocols = new(http.Protocols)
	h2cServer.Config.Protocols.SetUnencryptedHTTP2(true)
	h2cServer.Start()
	defer h2cServer.Close()
	grpcServer := grpc.NewServer()
	healthpb.RegisterHealthServer(grpcServer, health.NewServer())
	tlsServer := httptest.NewUnstartedServer(grpcServer)
	tlsServer.EnableHTTP2 = true
	tlsServer.StartTLS()
	defer tlsServer.Close()

	h2cPort, tlsPort := h2cServer.Listener.Addr().(*net.TCPAddr).Port, tlsServer.Listener.Addr().(*net.TCPAddr).Port
	for handler, expectedHealthy := range map[string]bool{
		fmt.Sprintf("httpGet: {port: %d, protocol: HTTP2}", h2cPort): true,
		fmt.Sprintf("httpGet: {port: %d}", h2cPort):                  false,
		fmt.Sprintf("grpc: {port: %d, mode: TLS}", tlsPort):          true,
		fmt.Sprintf("grpc: {port: %d, mode: Plaintext}", tlsPort):    false,
	} {
		m, err := Parse([]byte("apiVersion: v1\nkind: Pod\nmetadata: {name: a}\nspec:\n  containers:\n  - {name: sidecar, image: a}\n" +
			"  - {name: a, image: a, livenessProbe: {tcpSocket: {port: 1}}, startupProbe: {timeoutSeconds: 60, " + handler + "}}\n"))
		if err != nil {
			t.Fatal(err)
		}
		spec := applyDefaults(m.Pod()).Spec.Containers[1]
		err = runtimeClient{node: Node{}.withDefaults()}.runProbe(t.Context(), listProbes(&spec)[0], m.findProbeMode(1), spec,
			Container{}, "127.0.0.1")
		if (err == nil) != expectedHealthy {
			t.Errorf("%s: got %v, expected healthy = %t", handler, err, expectedHealthy)
		}
	}
}
