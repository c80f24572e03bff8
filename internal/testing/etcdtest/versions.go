package etcdtest

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strings"
)

// versions is the response of a member's /version endpoint.
type versions struct {
	Cluster string `json:"etcdcluster"`
	Storage string `json:"storage"`
}

// WaitForStorageVersion waits until every member, of etcd 3.6 or later, reports its minor version as its storage version.
// If etcd's first update of that value precedes the first commit of its database, it fails and is retried 4 seconds later.
func (c *Cluster) WaitForStorageVersion() {
	c.tb.Helper()
	c.waitForVersion("storage version", func(v versions) string { return v.Storage })
}

// waitForClusterVersion waits until every member reports its minor version as the cluster version.
// If a member is not yet listening at the first election, etcd reports 3.0 for the next 4 seconds.
func (c *Cluster) waitForClusterVersion() {
	c.tb.Helper()
	c.waitForVersion("cluster version", func(v versions) string { return v.Cluster })
}

func (c *Cluster) waitForVersion(description string, selectVersion func(versions) string) {
	c.tb.Helper()
	for _, m := range c.Members() {
		expected := m.Version[:strings.LastIndex(m.Version, ".")] + ".0"
		WaitUntil(c.tb, "the "+description+" of "+m.Name, func(ctx context.Context) error {
			v, err := m.fetchVersions(ctx)
			if actual := selectVersion(v); err == nil && actual != expected {
				return fmt.Errorf("expected %s, got %q", expected, actual)
			}
			return err
		})
	}
}

// fetchVersions uses the peer address, which needs neither TLS nor credentials.
func (m *Member) fetchVersions(ctx context.Context) (v versions, err error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+m.PeerAddress+"/version", nil)
	if err != nil {
		return v, err
	}
	request.Close = true
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return v, err
	}
	defer response.Body.Close()
	err = json.NewDecoder(response.Body).Decode(&v)
	return v, err
}
