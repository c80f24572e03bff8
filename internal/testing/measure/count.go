package measure

import (
	"bufio"
	"net/http"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
)

// Counter returns the number of requests so far.
type Counter func() int64

// NewMetricCounter sums a metric over servers, so it includes the requests of all their clients.
func NewMetricCounter(b *testing.B, client *http.Client, metric string, servers ...string) Counter {
	return func() (sum int64) {
		for _, server := range servers {
			sum += fetchMetricSum(b, client, metric, server)
		}
		return sum
	}
}

func fetchMetricSum(b *testing.B, client *http.Client, metric, server string) (sum int64) {
	response, err := client.Get(server + "/metrics")
	if err != nil {
		b.Fatal(err)
	}
	defer response.Body.Close()
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if line := lines.Text(); strings.HasPrefix(line, metric+"{") {
			_, text, _ := strings.CutLast(line, " ")
			value, _ := strconv.ParseFloat(text, 64)
			sum += int64(value)
		}
	}
	if sum == 0 {
		b.Fatalf("%s has counted no %s: %s", server, metric, response.Status)
	}
	return sum
}

// Transport counts HTTP requests. Give Wrap to a rest.Config's Wrap, and use Load as the [Counter].
type Transport struct{ atomic.Int64 }

// Wrap returns next with its requests counted.
func (t *Transport) Wrap(next http.RoundTripper) http.RoundTripper {
	return countingRoundTripper{next, t}
}

type countingRoundTripper struct {
	next http.RoundTripper
	t    *Transport
}

func (c countingRoundTripper) RoundTrip(r *http.Request) (*http.Response, error) {
	c.t.Add(1)
	return c.next.RoundTrip(r)
}
