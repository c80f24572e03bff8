package diagnose

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade"
)

// deprecatedAPI is a deprecated resource that a client has requested since the apiserver started.
type deprecatedAPI struct {
	name      string
	removedIn skew.Version
}

// fetchDeprecatedAPIs reads /metrics, which is large, only if target is a newer minor than the server's.
func (s *apiServer) fetchDeprecatedAPIs(ctx context.Context, conn *connection, target skew.Version) {
	request := conn.newGetRequest("/metrics")
	if request == nil || target.Minor <= s.version.Minor {
		return
	}
	body, err := request.SetHeader("Accept", "text/plain").Stream(ctx)
	if err != nil {
		s.metricsErr = err
		return
	}
	defer body.Close()
	s.deprecatedAPIs, s.metricsErr = parseDeprecatedAPIs(body)
}

var metricLabelPattern = regexp.MustCompile(`(\w+)="([^"]*)"`)

// parseDeprecatedAPIs reads Prometheus text, and omits the APIs that have no scheduled removal.
func parseDeprecatedAPIs(metrics io.Reader) ([]deprecatedAPI, error) {
	var apis []deprecatedAPI
	scanner := bufio.NewScanner(metrics)
	for scanner.Scan() {
		if !bytes.HasPrefix(scanner.Bytes(), []byte("apiserver_requested_deprecated_apis{")) {
			continue
		}
		labels := map[string]string{}
		for _, match := range metricLabelPattern.FindAllStringSubmatch(scanner.Text(), -1) {
			labels[match[1]] = match[2]
		}
		if removedIn, err := skew.ParseKubernetes(labels["removed_release"]); err == nil {
			name := strings.TrimPrefix(labels["group"]+"/"+labels["version"]+" "+labels["resource"], "/")
			apis = append(apis, deprecatedAPI{name, removedIn})
		}
	}
	return apis, scanner.Err()
}

// checkRequestedAPIs reports requests for APIs that the target removes. They are only warnings, because
// the metric is never reset, and the controller-manager, which the upgrade replaces, requests every served API.
func (o Observation) checkRequestedAPIs() []fault {
	var findings upgrade.Findings
	for _, s := range append(o.listProbedAPIServers(), o.endpoint) {
		if s == nil {
			continue
		}
		if s.metricsErr != nil {
			findings = append(findings, upgrade.Finding{
				Severity: upgrade.Warning, Reason: ReasonNotChecked, Subject: "removed APIs",
				Message: "could not read an apiserver's metrics: " + summarizeError(s.metricsErr),
				Hint:    "grant get on the non-resource URL /metrics",
			})
		}
		for _, api := range s.deprecatedAPIs {
			if api.removedIn.Minor <= o.upgrade.To.Minor {
				findings = append(findings, upgrade.Finding{
					Severity: upgrade.Warning, Reason: ReasonRemovedAPIRequested, Subject: api.name,
					Message: fmt.Sprintf("a client has requested this API since an apiserver started, and %s removes it", api.removedIn),
					Hint:    "find the clients by the annotation k8s.io/removed-release in the audit log, and update them",
				})
			}
		}
	}
	return newFaults(LayerUpgrade, "", findings...)
}

// storedResource is a resource that has objects, and whose storage version the upgrade removes.
type storedResource struct {
	api  skew.Removal
	name string
}

// readStoredResources fills in o.storedResources. It makes one request for each API version that
// the upgrade removes, and one more for each resource that is stored in such a version.
func (o *observer) readStoredResources(ctx context.Context, conn *connection) error {
	for _, api := range o.upgrade.Policy.Tables().APIs {
		request := conn.newGetRequest("/apis/" + api.Name)
		if request == nil || api.In.Minor <= o.endpoint.version.Minor || api.In.Minor > o.upgrade.To.Minor {
			continue
		}
		var discovery metav1.APIResourceList
		if err := ignoreNotFound(fetchJSON(ctx, request, &discovery)); err != nil {
			return err
		}
		for _, resource := range discovery.APIResources {
			if strings.Contains(resource.Name, "/") || !slices.Contains(resource.Verbs, "list") ||
				resource.StorageVersionHash != hashStorageVersion(api.Name, resource.Kind) {
				continue
			}
			var page struct{ Items []struct{} }
			if err := fetchJSON(ctx, conn.newGetRequest("/apis/"+api.Name+"/"+resource.Name).Param("limit", "1"), &page); err != nil {
				return err
			}
			if len(page.Items) > 0 {
				o.storedResources = append(o.storedResources, storedResource{api, resource.Name})
			}
		}
	}
	return nil
}

// hashStorageVersion returns the storageVersionHash that discovery shows for a kind stored in groupVersion.
func hashStorageVersion(groupVersion, kind string) string {
	sum := sha256.Sum256([]byte(groupVersion + "/" + kind))
	return base64.StdEncoding.EncodeToString(sum[:8])
}

func (o Observation) checkStoredResources() []fault {
	var faults []fault
	for _, resource := range o.storedResources {
		faults = append(faults, newFault(LayerUpgrade, "", upgrade.Finding{
			Severity: upgrade.Critical, Class: upgrade.Invalid, Reason: ReasonRemovedAPIStored,
			Subject: resource.api.Name + " " + resource.name,
			Message: fmt.Sprintf("objects are stored in this API version, which %s removes and cannot decode", resource.api.In),
			Hint:    "export the objects, and delete them before the upgrade",
		}))
	}
	return faults
}
