// Package archiveflags opens an archive from flags and from the AWS environment variables.
package archiveflags

import (
	"cmp"
	"os"
	"regexp"
	"strings"

	"filippo.io/age"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/datastore/archive"
	"github.com/quorate-go/quorate/datastore/archive/s3"
	"github.com/quorate-go/quorate/examples/internal/cli"
	"github.com/quorate-go/quorate/internal/textutil"
)

// Flags holds the values of the flags that [Define] defines.
type Flags struct {
	// Location is the value of --archive.
	Location      string
	identityFiles []string
	endpoint      string
	region        string
	time          string
	target        archive.Target
}

// Define defines --archive, --identity, the S3 flags, and the flags that select a point.
func Define() *Flags {
	f := &Flags{}
	pflag.StringVar(&f.Location, "archive", "", "the archive's `location`: a directory, or s3://BUCKET/PREFIX")
	pflag.StringArrayVar(&f.identityFiles, "identity", nil, "a `file` with age private keys; may be repeated")
	pflag.Int64Var(&f.target.Revision, "revision", 0, "select this revision instead of the latest")
	pflag.StringVar(&f.time, "time", "", "select the state at this `time`, such as 2027-01-31T14:05:00Z")
	pflag.IntVar(&f.target.Lineage, "lineage", 0, "select from this lineage, if the source was ever restored")
	pflag.StringVar(&f.endpoint, "s3-endpoint", "", "the S3 service's `URL` (or $AWS_ENDPOINT_URL); the default is Amazon S3")
	pflag.StringVar(&f.region, "s3-region", "", "the bucket's `region` (or $AWS_REGION)")
	return f
}

// Open returns the archive, with the identities if there are any. It sends no request.
func (f *Flags) Open() (archive.Archive, error) {
	store, err := f.openStore()
	if err != nil {
		return archive.Archive{}, err
	}
	identities, err := f.readIdentities()
	return archive.Archive{Store: store, Identities: identities}, err
}

// Target returns the point that --revision, --time and --lineage select.
func (f *Flags) Target() (target archive.Target, err error) {
	target = f.target
	if pflag.CommandLine.Changed("revision") && target.Revision <= 0 {
		return target, cli.Usagef("--revision must be positive, got %d", target.Revision)
	}
	if pflag.CommandLine.Changed("time") { // An empty variable in a script must not select the latest point.
		text := strings.Replace(textutil.Trim(f.time), " ", "T", 1)
		if err := target.Time.UnmarshalText([]byte(text)); err != nil || target.Time.IsZero() {
			return target, cli.Usagef("--time must be in RFC 3339 format with a zone, such as 2027-01-31T14:05:00Z, got %q", f.time)
		}
	}
	if err := target.Validate(); err != nil {
		return target, cli.Usagef("%w", err)
	}
	return target, nil
}

var schemePattern = regexp.MustCompile(`^([A-Za-z][A-Za-z0-9+.-]+):/`)

func (f *Flags) openStore() (archive.Store, error) {
	location := textutil.Trim(f.Location)
	scheme := schemePattern.FindStringSubmatch(location)
	switch {
	case location == "":
		return nil, cli.Usagef("--archive is required")
	case scheme == nil:
		return archive.Directory(f.Location), nil
	case scheme[1] != "s3":
		return nil, cli.Usagef("--archive must be a directory or s3://BUCKET/PREFIX, got the scheme %q", scheme[1])
	}
	keys := credentials.NewChainCredentials([]credentials.Provider{&credentials.EnvAWS{}, &credentials.FileAWSCredentials{}})
	store, err := s3.New(location, s3.Config{
		Endpoint:    cmp.Or(f.endpoint, os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL")),
		Region:      cmp.Or(f.region, os.Getenv("AWS_REGION"), os.Getenv("AWS_DEFAULT_REGION")),
		Credentials: keys,
	})
	if err != nil {
		return nil, cli.Usagef("%w", err)
	}
	if value, err := keys.GetWithContext(nil); err != nil || value.AccessKeyID == "" || value.SecretAccessKey == "" {
		return nil, cli.Usagef("S3 needs $AWS_ACCESS_KEY_ID and $AWS_SECRET_ACCESS_KEY, or a profile in ~/.aws/credentials")
	}
	return store, nil
}

func (f *Flags) readIdentities() ([]age.Identity, error) {
	var identities []age.Identity
	for _, path := range f.identityFiles {
		if strings.Contains(strings.ToUpper(path), "AGE-SECRET-KEY-") {
			return nil, cli.Usagef("--identity takes the path of a file, not the key itself")
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, cli.Usagef("--identity: %w", err)
		}
		parsed, err := archive.ParseIdentities(text)
		if err != nil {
			return nil, cli.Usagef("--identity %s: %w", path, err)
		}
		identities = append(identities, parsed...)
	}
	return identities, nil
}
