package manifests

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/quorate-go/quorate/upgrade/host"
)

const kubeletMetricsURL = "https://127.0.0.1:10250/metrics"

// kubeletCounters are the kubelet's metrics that show the progress of a stopped pod's cleanup.
type kubeletCounters struct {
	relistsStarted, relistsFinished int
	volumesUnmounted                int
	cgroupsDestroyed                int
	// managesCgroups is false if the kubelet creates no cgroups for pods.
	managesCgroups bool
}

// fetchKubeletCounters authenticates with the kubelet client certificate that
// dir's kube-apiserver manifest names. The kubelet caches an authorization for
// five minutes by default, so a request before the apiserver stops also authorizes later ones.
func fetchKubeletCounters(ctx context.Context, h host.Host, dir Dir) (kubeletCounters, error) {
	const maxPEMSize, maxMetricsSize = 1 << 20, 16 << 20
	file, err := dir.Find(apiServerContainer)
	if err != nil {
		return kubeletCounters{}, err
	}
	flags := parseAPIServerFlags(file.Manifest)
	certificatePEM, certificateErr := host.ReadFile(ctx, h, flags["kubelet-client-certificate"], maxPEMSize)
	keyPEM, keyErr := host.ReadFile(ctx, h, flags["kubelet-client-key"], maxPEMSize)
	certificate, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err := cmp.Or(certificateErr, keyErr, err); err != nil {
		return kubeletCounters{}, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, kubeletMetricsURL, nil)
	if err != nil {
		return kubeletCounters{}, err
	}
	// The kubelet's certificate is self-signed by default. The response only shortens a delay.
	transport := http.Transport{DialContext: h.Dial, DisableKeepAlives: true, DisableCompression: true}
	transport.TLSClientConfig = newProbeTLSConfig()
	transport.TLSClientConfig.Certificates = []tls.Certificate{certificate}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return kubeletCounters{}, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return kubeletCounters{}, fmt.Errorf("GET %s returned status %d", kubeletMetricsURL, response.StatusCode)
	}
	return parseKubeletCounters(io.LimitReader(response.Body, maxMetricsSize))
}

func parseKubeletCounters(metrics io.Reader) (counters kubeletCounters, err error) {
	lines := bufio.NewScanner(metrics)
	for lines.Scan() {
		series, text, _ := strings.CutLast(lines.Text(), " ")
		name, labels, _ := strings.Cut(series, "{")
		value, _ := strconv.ParseFloat(text, 64) // A comment has no value, and matches no name.
		switch name {
		case "kubelet_pleg_relist_interval_seconds_count":
			counters.relistsStarted = int(value) + 1 // The first relist has no preceding interval.
		case "kubelet_pleg_relist_duration_seconds_count":
			counters.relistsFinished = int(value)
		case "storage_operation_duration_seconds_count":
			if strings.Contains(labels, `operation_name="volume_unmount"`) && strings.Contains(labels, `status="success"`) {
				counters.volumesUnmounted += int(value)
			}
		case "kubelet_cgroup_manager_duration_seconds_count":
			if counters.managesCgroups = true; strings.Contains(labels, `operation_type="destroy"`) {
				counters.cgroupsDestroyed = int(value)
			}
		}
	}
	if lines.Err() == nil && (counters.relistsStarted == 0 || counters.relistsFinished == 0) {
		return counters, errors.New("the kubelet's metrics have no relist counters")
	}
	return counters, lines.Err()
}
