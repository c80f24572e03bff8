package datastore_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
)

var validEndpoints = []struct {
	text      string
	tls       datastore.TLSFiles
	name, dsn string
}{
	{text: "", name: "sqlite:///k3s/db/state.db", dsn: "/k3s/db/state.db"},
	{text: "sqlite://", name: "sqlite:///k3s/db/state.db", dsn: "/k3s/db/state.db"},
	{text: "litestream://", name: "sqlite:///k3s/db/state.db", dsn: "/k3s/db/state.db"},
	{text: "sqlite://./a/b.db?_journal=WAL&cache=shared", name: "sqlite:///k3s/a/b.db", dsn: "/k3s/a/b.db"},
	{text: "sqlite:///var/my db&a=b.db", name: "sqlite:///var/my db&a=b.db", dsn: "/var/my db&a=b.db"},
	{text: "sqlite://file:/var/my%20db?mode=rwc", name: "sqlite:///var/my db", dsn: "/var/my db"},
	{text: "postgres://", name: "postgres://postgres@localhost/kubernetes", dsn: "postgres://postgres:postgres@localhost/kubernetes"},
	{
		text: "postgresql://u:p%40ss@db.test:5432/K3s-DB", name: "postgres://u@db.test:5432/k3s-db",
		dsn: "postgres://u:p%40ss@db.test:5432/k3s-db",
	},
	{
		text: "postgres://u:p@ss@[2001:db8::1]:5432", name: "postgres://u@[2001:db8::1]:5432/kubernetes",
		dsn: "postgres://u:p%40ss@[2001:db8::1]:5432/kubernetes",
	},
	{
		text: "postgres://a.test:5432,b.test:5432/d?sslmode=disable&sslmode=require",
		name: "postgres://a.test:5432,b.test:5432/d", dsn: "postgres://a.test:5432,b.test:5432/d?sslmode=disable",
	},
	{
		text: "postgres:///d?host=/run/pg&user=u&password=p@ss", name: "postgres://u@/run/pg/d",
		dsn: "postgres:///d?host=%2Frun%2Fpg&password=p%40ss&user=u",
	},
	{
		text: "postgres://h/d", tls: datastore.TLSFiles{CA: "ca", Cert: "c", Key: "k"},
		name: "postgres://h/d", dsn: "postgres://h/d?sslcert=c&sslkey=k&sslmode=verify-full&sslrootcert=ca",
	},
	{
		text: "postgres://h/d?sslmode=require", tls: datastore.TLSFiles{CA: "ca"}, name: "postgres://h/d",
		dsn: "postgres://h/d?sslmode=require&sslrootcert=ca",
	},
	{
		text: "postgres://h/d?sslrootcert=own", tls: datastore.TLSFiles{CA: "ca"}, name: "postgres://h/d",
		dsn: "postgres://h/d?sslrootcert=own",
	},
	{text: "postgres://h/d?password=p,", name: "postgres://h/d", dsn: "postgres://h/d?password=p%2C"},
	{text: "mysql://u:a #b --c@tcp(h)/d", name: "mysql://u@h:3306/d", dsn: "u:a #b --c@tcp(h)/d"},
	{
		text: "mysql://", name: "mysql://root@/var/run/mysqld/mysqld.sock/kubernetes",
		dsn: "root@unix(/var/run/mysqld/mysqld.sock)/kubernetes",
	},
	{
		text: "mysql://", tls: datastore.TLSFiles{CA: "ca"}, name: "mysql://root@127.0.0.1:3306/kubernetes",
		dsn: "root@tcp(127.0.0.1)/kubernetes",
	},
	{text: "mysql://u:p@/s:s%@tcp(db.test:3307)/K3s-DB", name: "mysql://u@db.test:3307/K3s-DB", dsn: "u:p@/s:s%@tcp(db.test:3307)/K3s-DB"},
	{text: "mysql://u@tcp(db.test)/?timeout=5s", name: "mysql://u@db.test:3306/kubernetes", dsn: "u@tcp(db.test)/kubernetes?timeout=5s"},
}

func TestParseEndpoint_MatchesKine(t *testing.T) {
	for _, form := range validEndpoints {
		for _, inputFormat := range []string{"%s", "%s\n", "\ufeff%s\r\n", ` "%s" `, "'%s'\n"} {
			text := fmt.Sprintf(inputFormat, form.text)
			e, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{TLS: form.tls, Dir: "/k3s"})
			if err != nil {
				t.Errorf("%q: %v", text, err)
			} else if diff := cmp.Diff([]string{form.name, form.dsn}, []string{e.String(), e.DSN()}); diff != "" {
				t.Errorf("%q (-expected +got):\n%s", text, diff)
			}
		}
	}
}

func TestParseEndpoint_DefaultsToCurrentDirectory(t *testing.T) {
	e, err := datastore.ParseEndpoint("", datastore.EndpointOptions{})
	if expected, _ := filepath.Abs("db/state.db"); err != nil || e.Address != expected {
		t.Errorf("got %v, %v; expected %s", e, err, expected)
	}
}

func TestParseEndpoint_NonSQLBackend(t *testing.T) {
	for text, expected := range map[string]string{
		"https://e1:2379,https://e2:2379": "is etcd",
		"unixs://kine.sock":               "is etcd",
		"nats://u:hunter2@n1,nats://n2":   "is NATS",
		"jetstream://":                    "is NATS",
		"memory://":                       "memory backend",
	} {
		_, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{})
		if !errors.Is(err, datastore.ReasonNotSQL) || !strings.Contains(err.Error(), expected) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, expected %s", text, err, expected)
		}
	}
}

var invalidEndpoints = map[string]string{
	"u:hunter2@tcp(h)/d":                `missing "://"`,
	"hunter2://h":                       "unknown scheme",
	`"postgres://u:hunter2@h/d`:         "unmatched quote",
	"ENDPOINT=postgres://u:hunter2@h/d": "name of a variable",
	"export K3S_DATASTORE_ENDPOINT='postgres://u:hunter2@h/d'": "name of a variable",
	"datastore-endpoint: postgres://u:hunter2@h/d":             "name of a variable",
	"--datastore-endpoint mysql://u:hunter2@tcp(h)/d":          "or flag",
	"“postgres://u:hunter2@h/d”":                               "unmatched quote",
	`postgres://u:hunter2@h/d"`:                                "unmatched quote",
	"mysql://u:hunter2@tcp(h)/d'":                              "unmatched quote",
	`mysql://u:hunter2@tcp(h)/d' \`:                            "backslash",
	"sqlite:///state.db,":                                      "comma",
	"postgres://u:hunter2@h/d # production":                    "comment",
	"sqlite:///state.db # production":                          "comment",
	"mysql://u:hunter2@tcp(h)/d --token x":                     "another flag",
	"# production\npostgres://u:hunter2@h/d":                   "line break",
	"postgres://u:hunter2@h/d\u200b":                           "invisible",
	"\xff\xfes\x00q\x00":                                       "UTF-16",
	"Postgres://u:hunter2@h/d":                                 "lower case",
	"mariadb://u:hunter2@tcp(h)/d":                             "mysql (also for MariaDB)",
	"jdbc:postgresql://h/d?password=hunter2":                   "unknown scheme",
	"host=h password=hunter2":                                  `missing "://"`,
	"/var/lib/rancher/k3s/server/db/state.db":                  `missing "://"`,
	"postgres://u:hunter2@h/d\nother":                          "line break",
	"postgres://u:hunter2%zz@h/d":                              "percent-encode",
	"postgres://u:hunter2/x@h/d":                               "percent-encode",
	"postgres://u:12/hunter2@h/d":                              "percent-encode",
	"postgres://u:12#hunter2@h/d":                              "percent-encode",
	"postgres://u:a@hunter2?x@h/d":                             "percent-encode",
	"postgres://u:hunter2":                                     "percent-encode",
	"mysql://u:hunter2@h:3306/d":                               "tcp(HOST:PORT)",
	"mysql://u:hunter2@tcp192.0.2.5:3306)/d":                   "tcp(HOST:PORT)",
	"mysql://u:hunter2@tcp(h:port)/d":                          "tcp(HOST:PORT)",
	"mysql://u:hunter2@tcp(h)":                                 "slash",
	"mysql://u:a@/hunter2@tcp(h)":                              "slash",
	"postgres://u:hunter2>x@h/d":                               "/ < > ?",
	"postgres://u@h/db&password=hunter2":                       "before the first",
	"postgres://u@h/db;pwd=hunter2":                            "before the first",
	"postgres://u@h/db password=hunter2":                       "before the first",
	"postgres://u@h/password=hunter2":                          "before the first",
	"postgres://u@h/db&secret=hunter2":                         "before the first",
	"postgres://u@h/db%26password%3Dhunter2":                   "before the first",
	"postgres://u@h&password=hunter2":                          "before the first",
	"postgres://u;password=hunter2@h/db":                       "before the first",
	"postgres://h/db?user=u?password=hunter2":                  "before the first",
	"postgres://h/db?sslmode=disable?password=hunter2":         "before the first",
	"postgres://h/db?connect_timeout=5 password=hunter2":       "before the first",
	"postgres://h/db?Password=hunter2":                         "no such password parameter",
	"mysql://u@tcp(h)/db&password=hunter2":                     "before the first",
	"mysql://u@tcp(h,password=hunter2)/db":                     "before the first",
	"mysql://u@tcp(h)/db?password=hunter2":                     "no such password parameter",
	"sqlite:///state.db&_auth_pass=hunter2":                    "before the first",
	"sqlite:///var/my%20db":                                    "address different data",
	"sqlite:///var/100%/state.db":                              "address different data",
	"postgres://u:hunter2@h/a%2520b":                           "address different data",
	"postgres://u:hunter2@h/d?search_path=a%2520b":             "address different data",
	"sqlite://:memory:":                                        "in-memory",
	"sqlite://file:x?mode=memory":                              "in-memory",
}

func TestParseEndpoint_RejectsInvalidWithoutQuoting(t *testing.T) {
	assertRejected := func(text, cause string) {
		_, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{})
		if !errors.Is(err, upgrade.ReasonBadInput) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%.60q: got %v, expected %q", text, err, cause)
		}
		for ; err != nil; err = errors.Unwrap(err) {
			if strings.Contains(err.Error(), "hunter2") {
				t.Errorf("%.60q: error contains the password: %v", text, err)
			}
		}
	}
	for text, cause := range invalidEndpoints {
		assertRejected(text, cause)
	}
	assertRejected("postgres://u:hunter2@h/"+strings.Repeat("d", 16<<10), "at most 16384 bytes")
}

func TestParseEndpoint_Decoding(t *testing.T) {
	for _, c := range []struct {
		text string
		// expectedDSNs is indexed by Decoding. An empty string means that an error is expected.
		expectedDSNs [3]string
	}{
		{"sqlite:///a%20b", [3]string{"", "/a%20b", "/a b"}},
		{"sqlite:///100%", [3]string{"", "/100%", ""}},
		{"mysql://u:100%@tcp(h)/d", [3]string{"u:100%@tcp(h)/d", "u:100%@tcp(h)/d", ""}},
		{"mysql://u:a%25@tcp(h)/d", [3]string{"u:a%25@tcp(h)/d", "u:a%25@tcp(h)/d", "u:a%@tcp(h)/d"}},
		{"mysql://u@tcp%28h%29/d", [3]string{"u@tcp(h)/d", "", "u@tcp(h)/d"}},
		{"postgres://u:a%2Fb@h/d", [3]string{"postgres://u:a%2Fb@h/d", "postgres://u:a%2Fb@h/d", ""}},
		{"postgres://u:a%252Fb@h/d", [3]string{"postgres://u:a%252Fb@h/d", "postgres://u:a%252Fb@h/d", "postgres://u:a%2Fb@h/d"}},
	} {
		for decoding, expected := range c.expectedDSNs {
			e, err := datastore.ParseEndpoint(c.text, datastore.EndpointOptions{Decoding: datastore.Decoding(decoding)})
			if e.DSN() != expected || (err != nil) != (expected == "") {
				t.Errorf("%s with decoding %d: expected %q, got %q and %v", c.text, decoding, expected, e.DSN(), err)
			}
		}
	}
}

func FuzzParseEndpoint(f *testing.F) {
	for _, form := range validEndpoints {
		f.Add(form.text)
	}
	for text := range invalidEndpoints {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		e, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{})
		if err == nil && (e.Engine == "" || e.DSN() == "") {
			t.Errorf("expected a non-empty Engine and DSN, got %#v", e)
		}
		if err != nil && upgrade.ClassOf(err) != upgrade.Invalid {
			t.Errorf("expected an Invalid error, got %v", err)
		}
	})
}

// The marker "hunter2" must not appear in any output, regardless of the adjacent characters in the password.
func FuzzParseEndpoint_HidesPassword(f *testing.F) {
	for _, special := range []string{"", "@", "/", "?", "#", "%", ":", " ", "1/", "%2F", "%40h/", "%40tcp(h)/", "@/", "@tcp(", "1?a=b"} {
		f.Add(special, "")
		f.Add("", special)
	}
	f.Fuzz(assertPasswordHidden)
}

func TestParseEndpoint_HidesPasswordWithSeparators(t *testing.T) {
	t.Parallel()
	separators := []string{"", "@", "/", "?", "#", ":", "&", "=", "1", "%", "%40", "%2F", "%3F", "%23", "%25", "%3A"}
	for _, first := range separators {
		for _, second := range separators {
			for _, third := range separators {
				assertPasswordHidden(t, first+second, third)
				assertPasswordHidden(t, first, second+third)
			}
		}
	}
}

func assertPasswordHidden(t *testing.T, before, after string) {
	text := before + after
	if strings.Contains(text, "user=") || strings.Contains(text, "password=") || strings.Contains(text, "application_name=") {
		return // These parameters may contain "@", so the URL is valid and has no such password.
	}
	for _, form := range []string{"postgres://u:%s@h/d", "postgres://u:%s@h", "mysql://u:%s@tcp(h)/d", "mysql://u:%s@tcp(h)"} {
		text := fmt.Sprintf(form, before+"hunter2"+after)
		e, err := datastore.ParseEndpoint(text, datastore.EndpointOptions{})
		encoded, _ := json.Marshal(e)
		if formatted := fmt.Sprintf("%v %+v %#v %s %v", e, &e, e, encoded, err); strings.Contains(formatted, "hunter2") {
			t.Fatalf("%s: %s", text, formatted)
		}
	}
}
