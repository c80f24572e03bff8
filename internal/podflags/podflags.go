// Package podflags reads the command line of a control-plane pod.
package podflags

import (
	"context"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/quorate-go/quorate/etcdutil"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
)

// FindContainer returns the container named component, or else the first container.
// The lookup is by name because a patch can insert a sidecar at index 0.
func FindContainer(pod *corev1.Pod, component string) corev1.Container {
	if len(pod.Spec.Containers) == 0 {
		return corev1.Container{}
	}
	index := slices.IndexFunc(pod.Spec.Containers, func(c corev1.Container) bool { return c.Name == component })
	return pod.Spec.Containers[max(0, index)]
}

// Parse returns the flags of the container that [FindContainer] selects.
func Parse(pod *corev1.Pod, component string) skew.Flags {
	c := FindContainer(pod, component)
	return skew.ParseFlags(slices.Concat(c.Command, c.Args))
}

// Etcd is an apiserver's etcd client configuration. It is stored in journals, so it holds paths and no secrets.
type Etcd struct {
	Endpoints []string          `json:"endpoints"`
	TLS       etcdutil.TLSFiles `json:"tls"`
}

// ParseEtcd reads --etcd-servers, --etcd-cafile, --etcd-certfile and --etcd-keyfile from an apiserver's flags.
func ParseEtcd(flags skew.Flags) Etcd {
	return Etcd{
		Endpoints: strings.Split(flags["etcd-servers"], ","),
		TLS:       etcdutil.TLSFiles{CA: flags["etcd-cafile"], Cert: flags["etcd-certfile"], Key: flags["etcd-keyfile"]},
	}
}

// LoadConfig reads the TLS files from h, the apiserver's machine, and returns a configuration that dials from h.
func (e Etcd) LoadConfig(ctx context.Context, h host.Host) (config etcdutil.Config, err error) {
	config = etcdutil.Config{Endpoints: e.Endpoints, Dial: h.Dial}
	if e.TLS != (etcdutil.TLSFiles{}) {
		config.TLS, err = etcdutil.LoadTLS(ctx, h, e.TLS)
	}
	return config, err
}
