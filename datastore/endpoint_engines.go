package datastore

import (
	"cmp"
	"errors"
	"net"
	"net/url"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const defaultDatabase = "kubernetes"

var (
	errMalformedPostgresURL = errors.New("malformed URL; in the user name and password, percent-encode spaces, " +
		"non-ASCII characters and any of \" # % / < > ? @ [ \\ ] ^ ` { | }; for kine 0.18, then write each % as %25")
	errMalformedMySQLAddress = errors.New("malformed MySQL address; expected tcp(HOST:PORT) or unix(PATH), " +
		"and %2F for a slash in a parameter")
)

func parseSQLite(address string, opts EndpointOptions) (Endpoint, error) {
	path, query, _ := strings.Cut(cmp.Or(address, "db/state.db"), "?")
	if strings.HasPrefix(path, "file:") {
		u, err := url.Parse(path)
		if err == nil {
			path, err = url.PathUnescape(cmp.Or(u.Opaque, u.EscapedPath()))
		}
		if err != nil || (u.Host != "" && u.Host != "localhost") || strings.ContainsRune(path, 0) {
			return Endpoint{}, errors.New("invalid SQLite URI; expected file:PATH[?OPTIONS]")
		}
	}
	if path == "" || path == ":memory:" || slices.Contains(strings.Split(query, "&"), "mode=memory") {
		return Endpoint{}, errors.New("a temporary or in-memory SQLite database cannot be opened by another process")
	}
	if !filepath.IsAbs(path) {
		path = filepath.Join(opts.Dir, path)
	}
	path, err := filepath.Abs(path)
	return Endpoint{Engine: SQLite, Address: path, dsn: &path}, err
}

func parsePostgres(address string, opts EndpointOptions) (Endpoint, error) {
	u, err := url.Parse("postgres://" + cmp.Or(address, "postgres:postgres@localhost/"))
	if err != nil {
		return Endpoint{}, errMalformedPostgresURL // err quotes the password.
	}
	explicitParams, err := url.ParseQuery(u.RawQuery)
	if err != nil || authorityEndsInPassword(address) {
		return Endpoint{}, errMalformedPostgresURL
	}
	if u.Path == "" || u.Path == "/" {
		u.Path = "/" + defaultDatabase
	}
	u.Path = strings.ToLower(u.Path)

	params := url.Values{}
	for key, path := range map[string]string{"sslrootcert": opts.TLS.CA, "sslcert": opts.TLS.Cert, "sslkey": opts.TLS.Key} {
		if path != "" && !explicitParams.Has(key) {
			params.Set(key, path)
			params.Set("sslmode", "verify-full")
		}
	}
	for key := range explicitParams {
		params.Set(key, explicitParams.Get(key))
	}
	u.RawQuery = params.Encode()

	endpoint := Endpoint{
		Engine:   PostgreSQL,
		Address:  cmp.Or(params.Get("host"), u.Host),
		Database: cmp.Or(params.Get("dbname"), params.Get("database"), strings.TrimLeft(u.Path, "/")),
		User:     cmp.Or(params.Get("user"), u.User.Username()),
		dsn:      new(u.String()),
		tls:      TLSFiles{CA: params.Get("sslrootcert"), Cert: params.Get("sslcert"), Key: params.Get("sslkey")},
	}
	if port := params.Get("port"); port != "" {
		endpoint.Address = cmp.Or(params.Get("host"), u.Hostname()) + ":" + port
	}
	return endpoint, nil
}

// authorityEndsInPassword reports whether an unescaped "/", "?" or "#" in the password terminates the URL's authority.
// Parts of the password would then be displayed and resolved as the host, port and database.
func authorityEndsInPassword(address string) bool {
	authorityEnd := strings.IndexAny(address, "/?#")
	if authorityEnd < 0 {
		return false
	}
	path, query, _ := strings.Cut(address[authorityEnd:], "?")
	keysAllowingAtSign := []string{"user", "password", "sslpassword", "application_name"}
	return strings.Contains(path, "@") || slices.ContainsFunc(strings.Split(query, "&"), func(param string) bool {
		key, _, _ := strings.Cut(param, "=")
		return strings.Contains(param, "@") && !slices.Contains(keysAllowingAtSign, key)
	})
}

// parseMySQL parses [user[:password]@][network[(address)]]/database[?parameters]. The password is not escaped, so the
// delimiters are the last "/" and the last "@" before it.
func parseMySQL(dsn string, opts EndpointOptions) (Endpoint, error) {
	if dsn == "" {
		dsn = "root@unix(/var/run/mysqld/mysqld.sock)/"
		if opts.TLS != (TLSFiles{}) {
			dsn = "root@tcp(127.0.0.1)/"
		}
	}
	authority, pathAndQuery, hasSlash := strings.CutLast(dsn, "/")
	escapedDatabase, query, hasQuery := strings.Cut(pathAndQuery, "?")
	database, err := url.PathUnescape(escapedDatabase)
	if !hasSlash || err != nil || strings.Contains(escapedDatabase, "@") || strings.Contains(query, "@tcp(") {
		return Endpoint{}, errors.New("must end with a slash and a database name")
	}
	credentials, networkAddress, hasCredentials := strings.CutLast(authority, "@")
	if !hasCredentials {
		credentials, networkAddress = "", authority
	}
	address, err := parseMySQLAddress(networkAddress)
	if err != nil {
		return Endpoint{}, err
	}
	user, _, _ := strings.Cut(credentials, ":")
	dsn = authority + "/" + cmp.Or(escapedDatabase, defaultDatabase)
	if hasQuery {
		dsn += "?" + query
	}
	return Endpoint{
		Engine: MySQL, Address: address, Database: cmp.Or(database, defaultDatabase), User: user,
		dsn: &dsn, tls: opts.TLS, insecureSkipVerify: opts.InsecureSkipVerify,
	}, nil
}

// parseMySQLAddress parses network[(address)], with the defaults of go-sql-driver/mysql.
func parseMySQLAddress(text string) (string, error) {
	network, address, hasOpeningParen := strings.Cut(text, "(")
	address, hasClosingParen := strings.CutSuffix(address, ")")
	if hasOpeningParen != hasClosingParen {
		return "", errMalformedMySQLAddress
	}
	switch network {
	case "unix":
		return cmp.Or(address, "/tmp/mysql.sock"), nil
	case "", "tcp":
		address = cmp.Or(address, "127.0.0.1")
		if _, _, err := net.SplitHostPort(address); err != nil {
			address = net.JoinHostPort(address, "3306")
		}
	case "tcp4", "tcp6":
	default:
		return "", errMalformedMySQLAddress
	}
	_, port, _ := net.SplitHostPort(address)
	if _, err := strconv.ParseUint(port, 10, 16); err != nil {
		return "", errMalformedMySQLAddress
	}
	return address, nil
}
