package etcdutil

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// endpoint is a client or peer URL in canonical form.
type endpoint struct {
	scheme  string // http, https, unix or unixs
	address string // host:port, or a socket's path
}

func (e endpoint) String() string { return e.scheme + "://" + e.address }

func (e endpoint) usesTLS() bool { return strings.HasSuffix(e.scheme, "s") }

func (e endpoint) network() string {
	if strings.HasPrefix(e.scheme, "unix") {
		return "unix"
	}
	return "tcp"
}

// isLoopback reports whether the endpoint refers to a different server on each machine.
func (e endpoint) isLoopback() bool {
	return e.host() == "localhost" || net.ParseIP(e.host()).IsLoopback()
}

// host returns the name that the server's certificate must contain.
func (e endpoint) host() string {
	host, _, err := net.SplitHostPort(e.address)
	if err != nil || strings.Contains(host, "/") {
		return "localhost"
	}
	return host
}

// parseEndpoints parses lists of URLs that are separated by commas, semicolons or white space, and removes duplicates.
// If defaultScheme or defaultPort is empty, each URL must have its own.
func parseEndpoints(lists []string, defaultScheme, defaultPort string) ([]endpoint, error) {
	var all []endpoint
	for _, list := range lists {
		if len(list) > maxListLength {
			return nil, fmt.Errorf("URL list must be at most %d bytes, got %d", maxListLength, len(list))
		}
		for _, text := range strings.FieldsFunc(list, isSeparator) {
			if text = trimValue(text); text == "" {
				continue
			}
			e, err := parseEndpoint(text, defaultScheme, defaultPort)
			if err != nil {
				return nil, err
			}
			if !slices.Contains(all, e) {
				all = append(all, e)
			}
			if len(all) > maxEndpoints {
				return nil, fmt.Errorf("URL list has more than %d URLs", maxEndpoints)
			}
		}
	}
	return all, nil
}

func parseEndpoint(text, defaultScheme, defaultPort string) (endpoint, error) {
	if len(text) > maxURLLength {
		return endpoint{}, fmt.Errorf("URL must be at most %d bytes, got %d", maxURLLength, len(text))
	}
	scheme, rest, found := strings.Cut(text, "://")
	if !found {
		scheme, rest = defaultScheme, text
		if s, path, _ := strings.Cut(text, ":"); s == "unix" || s == "unixs" {
			scheme, rest = s, path
		}
	}
	scheme = strings.ToLower(scheme)
	if (scheme == "unix" || scheme == "unixs") && rest != "" {
		return endpoint{scheme, rest}, nil
	}
	if strings.Contains(text, "@") {
		return endpoint{}, errors.New("URL must not contain a user or password; use Config.User and Config.Password")
	}
	if scheme != "http" && scheme != "https" {
		return endpoint{}, fmt.Errorf("%q is not an http://, https://, unix:// or unixs:// URL", text)
	}
	address, err := parseAddress(strings.TrimRight(rest, "/"), defaultPort)
	if err != nil {
		return endpoint{}, fmt.Errorf("%q %w", text, err)
	}
	return endpoint{scheme, address}, nil
}

// hostNamePattern requires a letter, so that a mistyped IPv4 address is not accepted as a host name.
var hostNamePattern = regexp.MustCompile(`^[a-z0-9_.-]*[a-z][a-z0-9_.-]*$`)

func parseAddress(text, defaultPort string) (string, error) {
	if strings.Count(text, ":") > 1 && !strings.HasPrefix(text, "[") {
		return "", errors.New("has too many colons; enclose an IPv6 address in brackets")
	}
	u, err := url.Parse("//" + text)
	if err != nil || text == "" || u.Host != text {
		return "", errors.New("is not of the form scheme://host:port")
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), defaultPort), 10, 16)
	if err != nil || port == 0 {
		return "", errors.New("must have a port between 1 and 65535")
	}
	host := cmp.Or(strings.ToLower(u.Hostname()), "127.0.0.1")
	if ip, err := netip.ParseAddr(host); err == nil {
		host = ip.String()
	} else if strings.ContainsAny(host, ":[]") {
		return "", errors.New("has a malformed IPv6 address")
	} else if !hostNamePattern.MatchString(host) {
		return "", errors.New("has a host that is neither a name nor an IP address")
	}
	return net.JoinHostPort(host, strconv.FormatUint(port, 10)), nil
}

// parseAdvertisedURLs parses a member's URLs. It skips invalid ones and wildcard addresses such as 0.0.0.0.
func parseAdvertisedURLs(urls []string) []endpoint {
	var all []endpoint
	for _, text := range urls {
		if e, err := parseEndpoint(text, "", ""); err == nil && !net.ParseIP(e.host()).IsUnspecified() {
			all = append(all, e)
		}
	}
	return all
}

func formatURLs(endpoints []endpoint) []string {
	urls := make([]string, len(endpoints))
	for i, e := range endpoints {
		urls[i] = e.String()
	}
	return urls
}
