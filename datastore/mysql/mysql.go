// Package mysql is the MySQL and MariaDB driver for package datastore. It uses github.com/go-sql-driver/mysql, as kine does.
package mysql

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"database/sql/driver"
	"fmt"
	"net"
	"os"

	"github.com/go-sql-driver/mysql"

	"github.com/quorate-go/quorate/datastore"
	"github.com/quorate-go/quorate/upgrade"
)

// Driver connects to MySQL and MariaDB.
type Driver struct{}

// Engine returns [datastore.MySQL].
func (Driver) Engine() datastore.Engine { return datastore.MySQL }

// Connector implements [datastore.Driver]. It applies the endpoint's parameters and TLS files as kine does.
func (Driver) Connector(ctx context.Context, e datastore.Endpoint, access datastore.Access) (driver.Connector, error) {
	config, ok := parseDSN(e.DSN())
	if !ok {
		return nil, upgrade.BadInput("invalid datastore endpoint: the MySQL driver rejects a parameter").
			WithHint("check the parameters after the question mark; tls must be true, false, skip-verify or preferred")
	}
	if files := e.TLS(); files != (datastore.TLSFiles{}) {
		tlsConfig, err := loadTLSConfig(files)
		if err != nil {
			return nil, upgrade.Invalidf(datastore.ReasonTLS, "loading the TLS files: %w", err).
				WithHint("check the paths, and set both or neither of TLSFiles.Cert and TLSFiles.Key")
		}
		// As in kine, a tls parameter that enables TLS takes precedence over the files.
		if config.TLS == nil {
			config.TLS, tlsConfig.InsecureSkipVerify = tlsConfig, e.InsecureSkipVerify()
		}
	}
	if access == datastore.AccessCreate {
		config.DBName = ""
	}
	config.Logger = &mysql.NopLogger{}
	// The endpoint's readTimeout and writeTimeout are meant for kine, and would interrupt a long statement.
	config.ReadTimeout, config.WriteTimeout = 0, 0
	dial := new(net.Dialer).DialContext
	if dialer := e.Dialer(); dialer != nil {
		dial = dialer.Dial
	}
	// The driver ignores the context when it closes a result set, statement or connection, so close the socket instead.
	config.DialFunc = func(dialCtx context.Context, network, address string) (net.Conn, error) {
		conn, err := dial(dialCtx, network, address)
		if err == nil {
			context.AfterFunc(ctx, func() { _ = conn.Close() })
		}
		return conn, err
	}
	return mysql.NewConnector(config)
}

// parseDSN discards the driver's error, which may quote the password. It also recovers from the driver's panic on a
// parameter that is no longer supported.
func parseDSN(dsn string) (config *mysql.Config, ok bool) {
	defer func() { _ = recover() }()
	config, err := mysql.ParseDSN(dsn)
	return config, err == nil
}

func loadTLSConfig(files datastore.TLSFiles) (*tls.Config, error) {
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if files.CA != "" {
		pem, err := os.ReadFile(files.CA)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("%s contains no PEM certificate", files.CA)
		}
	}
	if files.Cert != "" || files.Key != "" {
		pair, err := tls.LoadX509KeyPair(files.Cert, files.Key)
		if err != nil {
			return nil, err
		}
		config.Certificates = []tls.Certificate{pair}
	}
	return config, nil
}
