package datastore

import (
	"cmp"
	"context"
	"errors"
	"net"
	"strings"
	"unicode/utf8"

	"github.com/quorate-go/quorate/internal/textutil"
	"github.com/quorate-go/quorate/upgrade"
)

// Engine identifies a type of SQL database.
type Engine string

// The supported engines. MySQL includes MariaDB.
const (
	SQLite     Engine = "sqlite"
	PostgreSQL Engine = "postgres"
	MySQL      Engine = "mysql"
)

// EndpointOptions holds the settings of kine that affect how it interprets an endpoint.
type EndpointOptions struct {
	TLS TLSFiles
	// Dir is kine's working directory, against which a relative SQLite path is resolved. For k3s it is
	// /var/lib/rancher/k3s/server. The default is the current directory.
	Dir string
	// InsecureSkipVerify is kine's --skip-verify. As in kine, it applies only to MySQL with TLS files.
	InsecureSkipVerify bool
	// Decoding selects the kine release whose percent-decoding applies. The default is [DecodingAuto].
	Decoding Decoding
	// Dialer, if set, opens the connections to PostgreSQL or MySQL, for example from kine's machine through an SSH host.
	Dialer Dialer
}

// Dialer opens network connections. Every host.Host is one.
type Dialer interface {
	Dial(ctx context.Context, network, address string) (net.Conn, error)
}

// Endpoint is a parsed --datastore-endpoint. Formatting or JSON-encoding it never reveals the password. Its exported
// fields are informational: modifying them does not change the connection target.
type Endpoint struct {
	Engine Engine `json:"engine"`
	// Address is host:port, a comma-separated list of those, the path of a Unix socket, or the path of the SQLite file.
	Address  string `json:"address"`
	Database string `json:"database,omitempty"`
	User     string `json:"user,omitempty"`

	// dsn contains the password. It is a pointer so that fmt prints only its address.
	dsn                *string
	tls                TLSFiles
	insecureSkipVerify bool
	// dialer is a pointer so that fmt prints only its address.
	dialer *Dialer
	// wasTrimmed is true if trimInput changed the text.
	wasTrimmed bool
	// requiresKine017 is true if kine 0.18 would reject the endpoint, or would interpret it as fallback.
	requiresKine017 bool
	// fallback is kine 0.18's interpretation, if it addresses the same data with a different DSN.
	fallback *Endpoint
}

// String returns the endpoint without its password and parameters.
func (e Endpoint) String() string {
	text := string(e.Engine) + "://"
	if e.User != "" {
		text += e.User + "@"
	}
	text += e.Address
	if e.Database != "" {
		text += "/" + e.Database
	}
	return text
}

// DSN returns the data source name for a [Driver], including the password. It is a URL for PostgreSQL, a go-sql-driver
// DSN for MySQL, and an absolute path for SQLite.
func (e Endpoint) DSN() string {
	if e.dsn == nil {
		return ""
	}
	return *e.dsn
}

// TLS returns the effective TLS files: [EndpointOptions.TLS], overridden by the parameters of a PostgreSQL URL.
func (e Endpoint) TLS() TLSFiles { return e.tls }

// Dialer returns [EndpointOptions.Dialer], which may be nil.
func (e Endpoint) Dialer() Dialer {
	if e.dialer == nil {
		return nil
	}
	return *e.dialer
}

// InsecureSkipVerify reports whether verification of the server's certificate is skipped when [Endpoint.TLS] is used.
func (e Endpoint) InsecureSkipVerify() bool { return e.insecureSkipVerify }

// ParseEndpoint parses a --datastore-endpoint of up to 16 KiB as kine does, including its defaults: the empty string
// means SQLite at db/state.db. It accesses no file and no network, and its errors never quote text. For an etcd or NATS
// endpoint it returns [ReasonNotSQL].
//
// It trims white space, a byte order mark and one pair of quotes. Kine does not, so [Check] then reports
// [ReasonEndpointUntidy].
func ParseEndpoint(text string, opts EndpointOptions) (Endpoint, error) {
	trimmed, err := normalizeInput(text)
	if err != nil {
		return Endpoint{}, newEndpointError(err)
	}
	scheme, address, ok := strings.Cut(cmp.Or(trimmed, "sqlite://"), "://")
	if !ok {
		return Endpoint{}, newEndpointError(errors.New(`missing "://"`))
	}
	parse, err := lookupParser(scheme)
	if err != nil {
		return Endpoint{}, err
	}
	endpoint, err := opts.Decoding.parseAddress(address, func(address string) (Endpoint, error) {
		endpoint, err := parse(address, opts)
		if err := cmp.Or(checkPrintableLine(address), checkNoTrailingText(address), err); err != nil {
			return Endpoint{}, err
		}
		if opts.Dialer != nil {
			endpoint.dialer = &opts.Dialer
		}
		return endpoint, checkNoMisplacedSecret(endpoint)
	})
	if err != nil {
		return Endpoint{}, newEndpointError(err)
	}
	endpoint.wasTrimmed = trimmed != text
	return endpoint, nil
}

// addressParser parses the part of an endpoint that follows "://".
type addressParser func(address string, opts EndpointOptions) (Endpoint, error)

// lookupParser does not quote an unknown scheme in its error, because the text may be a misplaced password.
func lookupParser(scheme string) (addressParser, error) {
	switch scheme {
	case "sqlite", "litestream":
		return parseSQLite, nil
	case "postgres", "postgresql":
		return parsePostgres, nil
	case "mysql":
		return parseMySQL, nil
	case "http", "https", "unix", "unixs":
		return nil, newNotSQLError("etcd", scheme, "check and back up etcd with package etcdutil or etcdctl")
	case "nats", "jetstream":
		return nil, newNotSQLError("NATS", scheme, "check and back up the stream with the NATS tools")
	case "memory", "t4", "split":
		return nil, newNotSQLError("kine's "+scheme+" backend", scheme, "use the tools of that backend")
	}
	switch {
	case strings.ContainsAny(scheme, textutil.Quotes+"= "):
		return nil, newEndpointError(errors.New("starts with an unmatched quote, or with the name of a variable or flag"))
	case scheme != strings.ToLower(scheme):
		return nil, newEndpointError(errors.New("the scheme must be in lower case"))
	default:
		return nil, newEndpointError(errors.New("unknown scheme; expected sqlite, postgres or mysql (also for MariaDB)"))
	}
}

// checkNoTrailingText rejects text that was copied from the rest of a line in a unit or configuration file. The text
// would become part of the database name, and a restore would create that database.
func checkNoTrailingText(address string) error {
	afterCredentials := address
	if _, after, ok := strings.CutLast(address, "@"); ok {
		afterCredentials = after
	}
	if _, password, ok := strings.CutLast(afterCredentials, "password="); ok && !strings.Contains(password, "&") {
		return nil // A password may end in any character.
	}
	switch lastRune, _ := utf8.DecodeLastRuneInString(afterCredentials); {
	case strings.Contains(afterCredentials, " #"):
		return errors.New("ends with a comment")
	case strings.Contains(afterCredentials, " --"):
		return errors.New("ends with another flag")
	case strings.ContainsRune(textutil.Quotes+`\,;`, lastRune):
		return errors.New("ends with an unmatched quote, a backslash, a comma or a semicolon")
	default:
		return nil
	}
}

func newEndpointError(cause error) error {
	return upgrade.BadInput("invalid datastore endpoint: %w", cause).
		WithHint("use postgres://USER@HOST:5432/DB, mysql://USER@tcp(HOST:3306)/DB or sqlite:///PATH; " +
			"a password follows USER and a colon")
}

func newNotSQLError(backend, scheme, hint string) error {
	return upgrade.Invalidf(ReasonNotSQL, "a %s:// endpoint is %s, not an SQL database", scheme, backend).WithHint(hint)
}
