package s3

import (
	"io/fs"
	"net/http"
	"net/url"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/s3utils"

	"github.com/quorate-go/quorate/upgrade"
)

const (
	defaultEndpoint = "https://s3.amazonaws.com"
	// maxAttempts is low, because a writer retries with newer data.
	maxAttempts = 3
	// maxIdleConnections is above the number of entries that a reader prefetches.
	maxIdleConnections = 64
)

// Config selects the service for [New].
type Config struct {
	// Endpoint is the service's http:// or https:// URL. The default is Amazon S3.
	Endpoint string
	// Region is looked up from the bucket by default.
	Region string
	// Credentials is required. Use, for example, [credentials.NewStaticV4] or [credentials.NewIAM].
	Credentials *credentials.Credentials
	// Transport can set a private CA or a dialer. The default is [minio.DefaultTransport].
	Transport http.RoundTripper
}

// New returns the store at location, which has the form s3://BUCKET or s3://BUCKET/PREFIX. The bucket must exist.
// New sends no request.
func New(location string, config Config) (*Store, error) {
	bucket, prefix, err := parseLocation(location)
	if err != nil {
		return nil, err
	}
	if config.Credentials == nil {
		return nil, upgrade.BadInput("s3.Config.Credentials is required")
	}
	endpoint, err := parseEndpoint(config.Endpoint)
	if err != nil {
		return nil, err
	}
	isSecure := endpoint.Scheme == "https"
	if config.Transport == nil {
		transport, err := minio.DefaultTransport(isSecure)
		if err != nil {
			return nil, err
		}
		transport.MaxIdleConnsPerHost = maxIdleConnections
		config.Transport = transport
	}
	client, err := minio.NewCore(endpoint.Host, &minio.Options{
		Creds: config.Credentials, Secure: isSecure, Region: config.Region, Transport: config.Transport, MaxRetries: maxAttempts,
	})
	if err != nil {
		return nil, upgrade.BadInput("s3.Config.Endpoint %q is invalid: %v", endpoint, err)
	}
	return &Store{client: *client, bucket: bucket, prefix: prefix}, nil
}

func parseLocation(location string) (bucket, prefix string, err error) {
	rest, hasScheme := strings.CutPrefix(location, "s3://")
	// A secret key can contain a slash, so the @ of misplaced credentials can be anywhere.
	if strings.Contains(location, "?") || strings.Contains(rest, ":") && strings.Contains(rest, "@") {
		return "", "", upgrade.BadInput("the S3 location must be s3://BUCKET/PREFIX, without credentials or a query")
	}
	bucket, prefix, _ = strings.Cut(strings.TrimRight(rest, "/"), "/")
	if !hasScheme || s3utils.CheckValidBucketName(bucket) != nil || prefix != "" && !fs.ValidPath(prefix) {
		return "", "", upgrade.BadInput("the S3 location must be s3://BUCKET/PREFIX, got %q", location)
	}
	return bucket, prefix, nil
}

func parseEndpoint(text string) (*url.URL, error) {
	if text == "" {
		text = defaultEndpoint
	}
	if strings.ContainsAny(text, "@?") {
		return nil, upgrade.BadInput("s3.Config.Endpoint must not contain credentials or a query")
	}
	endpoint, err := url.Parse(strings.TrimRight(text, "/"))
	if err != nil || endpoint.Scheme != "http" && endpoint.Scheme != "https" || endpoint.Host == "" || endpoint.Path != "" {
		return nil, upgrade.BadInput("s3.Config.Endpoint must be an http:// or https:// URL without a path, got %q", text)
	}
	return endpoint, nil
}
