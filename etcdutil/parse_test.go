package etcdutil

import (
	"crypto/sha256"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/upgrade"
)

var endpointFormats = map[string]string{
	"https://127.0.0.1:2379":                "https://127.0.0.1:2379",
	"https://127.0.0.1:2379/":               "https://127.0.0.1:2379",
	"127.0.0.1:2379":                        "https://127.0.0.1:2379",
	":2379":                                 "https://127.0.0.1:2379",
	"HTTP://Localhost:22379":                "http://localhost:22379",
	"etcd.example.test":                     "https://etcd.example.test:2379",
	"https://[2001:DB8:0::17]:4001":         "https://[2001:db8::17]:4001",
	"[::1]":                                 "https://[::1]:2379",
	"\ufeff\"a:1, b:2,\"\r\n":               "https://a:1,https://b:2",
	"'a:1'\n'a:1/'":                         "https://a:1",
	"“a:1”; “b:2”\u200b":                    "https://a:1,https://b:2",
	"unix:///run/etcd.sock,unixs:etcd.sock": "unix:///run/etcd.sock,unixs://etcd.sock",
}

func TestNew_EndpointFormats(t *testing.T) {
	for text, expected := range endpointFormats {
		c, err := New(Config{Endpoints: []string{text}, TLS: &tls.Config{}})
		if diff := cmp.Diff(expected, c.String()); diff != "" {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
}

func buildEndpointList(endpoints int) (list string) {
	for i := range endpoints {
		list += fmt.Sprintf("a:%d,", i+1)
	}
	return list
}

func TestNew_RejectsInvalidEndpoints(t *testing.T) {
	for text, expected := range map[string]string{
		",,":                          "at least one URL",
		"https://fd00:20::2:2379":     "IPv6 address in brackets",
		"https://root:hunter2@a:2379": "user or password",
		"mysql://a:3306":              "is not an http://",
		"a:70000":                     "between 1 and 65535",
		"a:port":                      "scheme://host:port",
		"https://":                    "scheme://host:port",
		"/events#https://e3:2379":     "is not an http://",
		"https://a:2379/health":       "scheme://host:port",
		"$ETCD_HOST:2379":             "neither a name nor an IP address",
		"https://<node-ip>:2379":      "neither a name nor an IP address",
		"10.0.0.256:2379":             "neither a name nor an IP address",
		`["https://a:2379"]`:          "is not an http://",
		"--endpoints=https://a:2379":  "is not an http://",
		"a:1 # the first":             `"#" is not`,
		buildEndpointList(101):        "more than 100",
		strings.Repeat("a", 3000):     "at most 2048 bytes",
		strings.Repeat("a", 1<<20):    "at most 65536 bytes",
	} {
		_, err := New(Config{Endpoints: []string{text}})
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), expected) ||
			strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.40q: expected %q, got %v", text, expected, err)
		}
	}
}

func FuzzSnapshotVerifier_IgnoresChunkSize(f *testing.F) {
	f.Add([]byte("data"), uint8(7))
	f.Fuzz(func(t *testing.T, data []byte, chunk uint8) {
		file := append(binary.LittleEndian.AppendUint32(make([]byte, boltMagicOffset), boltMagic), data...)
		file = append(file, make([]byte, 512-len(file)%512)...)
		sum := sha256.Sum256(file)
		file = append(file, sum[:]...)
		for _, isComplete := range []bool{true, false} {
			var check snapshotVerifier
			for part := range slices.Chunk(file, int(chunk)+1) {
				_, _ = check.Write(part)
			}
			if _, err := check.verifyDigest(); isComplete != (err == nil) {
				t.Fatalf("expected valid: %t, got %v", isComplete, err)
			}
			file[len(data)]++
		}
	})
}

func FuzzParseEndpoints_RoundTrip(f *testing.F) {
	for text := range endpointFormats {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		endpoints, err := parseEndpoints([]string{text}, "https", "2379")
		if err != nil || len(text) > maxURLLength/2 {
			return
		}
		reparsed, err := parseEndpoints(formatURLs(endpoints), "", "")
		if err != nil || !slices.Equal(endpoints, reparsed) {
			t.Fatalf("%q is parsed as %q, and then as %q, %v", text, endpoints, reparsed, err)
		}
	})
}
