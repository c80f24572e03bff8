// Package etcdflags connects to etcd with the flags and environment variables of etcdctl. Importing it defines the flags.
package etcdflags

import (
	"cmp"
	"context"
	"os"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/examples/internal/cli"
)

var (
	endpoints = pflag.StringArray("endpoints", nil,
		"client `URLs` of members, separated by commas; may be repeated (or $ETCDCTL_ENDPOINTS)")
	caFile     = defineEtcdctlFlag("cacert", "the CA `file` that signed the members' certificates")
	certFile   = defineEtcdctlFlag("cert", "the client's certificate `file`")
	keyFile    = defineEtcdctlFlag("key", "the client's key `file`")
	user       = defineEtcdctlFlag("user", "`name`[:password] for etcd's authentication")
	password   = defineEtcdctlFlag("password", "the user's password")
	skipVerify = pflag.Bool("insecure-skip-tls-verify", false, "do not verify the members' certificates")

	// DialTimeout is the value of --dial-timeout.
	DialTimeout = pflag.Duration("dial-timeout", 2*time.Second, "timeout for the members' responses")
)

// defineEtcdctlFlag defines a flag that, as in etcdctl, defaults to an environment variable.
func defineEtcdctlFlag(name, help string) func() string {
	variable := "ETCDCTL_" + strings.ToUpper(name)
	value := pflag.String(name, "", help+" (or $"+variable+")")
	return func() string { return cmp.Or(*value, os.Getenv(variable)) }
}

// Endpoints returns the members' URLs, separated by commas, or "" if none were given.
func Endpoints() string { return cmp.Or(strings.Join(*endpoints, ","), os.Getenv("ETCDCTL_ENDPOINTS")) }

// NewCluster returns a client for the members.
func NewCluster(ctx context.Context) (c *etcdutil.Cluster, err error) {
	urls := Endpoints()
	if urls == "" {
		return nil, cli.Usagef("--endpoints is required")
	}
	config := etcdutil.Config{Endpoints: []string{urls}, User: user(), Password: password(), Timeout: *DialTimeout}
	if config.Password == "" {
		config.User, config.Password, _ = strings.Cut(config.User, ":")
	}
	if files := (etcdutil.TLSFiles{CA: caFile(), Cert: certFile(), Key: keyFile()}); files != (etcdutil.TLSFiles{}) || *skipVerify {
		if config.TLS, err = etcdutil.LoadTLS(ctx, nil, files); err != nil {
			return nil, cli.Usagef("%w", err)
		}
		config.TLS.InsecureSkipVerify = *skipVerify
	}
	if c, err = etcdutil.New(config); err != nil {
		return nil, cli.Usagef("%w", err)
	}
	return c, nil
}
