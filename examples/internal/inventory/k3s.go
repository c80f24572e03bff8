package inventory

import (
	"context"
	"fmt"
	"slices"

	"github.com/quorate-go/quorate/internal/textutil/textfile"
	"github.com/quorate-go/quorate/skew"
	"github.com/quorate-go/quorate/upgrade/host"
	"github.com/quorate-go/quorate/upgrade/host/sshhost"
	"github.com/quorate-go/quorate/upgrade/k3s"
)

// K3sFile describes a k3s or RKE2 cluster and its upgrade.
type K3sFile struct {
	Version  skew.Version  `yaml:"version"`
	Binaries []k3sBinary   `yaml:"binaries"`
	Drain    k3s.DrainMode `yaml:"drain"`
	Servers  []k3sNode     `yaml:"servers"`
	Agents   []k3sNode     `yaml:"agents"`
	SSH      sshOptions    `yaml:"ssh"`
	OnNode   k3sScripts    `yaml:"onNode"`
}

// k3sBinary has either SHA256 or Checksums, the path of the release's checksum file.
type k3sBinary struct{ Path, SHA256, Checksums, Images string }

type k3sNode struct{ Name, Address, Service string }

type k3sScripts struct{ Install, Restart string }

// ReadK3s reads the file, and resolves the local paths in it.
func ReadK3s(ctx context.Context, file string) (in K3sFile, err error) {
	text, err := host.ReadFile(ctx, host.Local(), file, MaxSize)
	if err == nil {
		err = decode(text, &in)
	}
	paths := in.SSH.listPaths()
	for i := range in.Binaries {
		paths = append(paths, &in.Binaries[i].Path, &in.Binaries[i].Checksums, &in.Binaries[i].Images)
	}
	if err != nil {
		return in, err
	}
	err = resolvePaths(file, paths...)
	return in, err
}

// ListBinaries returns the binaries, with the content of their checksum files.
func (in K3sFile) ListBinaries(ctx context.Context) (binaries []k3s.Binary, err error) {
	for i, b := range in.Binaries {
		if (b.SHA256 == "") == (b.Checksums == "") {
			return nil, fmt.Errorf("binaries[%d] must have exactly one of sha256 and checksums", i)
		}
		if b.Checksums != "" {
			text, err := host.ReadFile(ctx, host.Local(), b.Checksums, MaxSize)
			if err != nil {
				return nil, fmt.Errorf("binaries[%d].checksums: %w", i, err)
			}
			b.SHA256 = string(textfile.Decode(text))
		}
		binaries = append(binaries, k3s.Binary{Path: b.Path, SHA256: b.SHA256, ImagesPath: b.Images})
	}
	return binaries, nil
}

// Connect returns the machines. Each SSH connection opens on first use, and lasts until closeAll is called.
func (in K3sFile) Connect(ctx context.Context) (servers, agents []k3s.Machine, closeAll func(), err error) {
	var machines []k3s.Machine
	closeAll = func() {
		for _, m := range machines {
			_ = m.Host.(*sshhost.Host).Close()
		}
	}
	for _, n := range slices.Concat(in.Servers, in.Agents) {
		h, err := in.SSH.newHost(ctx, node{n.Name, n.Address})
		if err != nil {
			closeAll()
			return nil, nil, nil, fmt.Errorf("%s: %w", n.Name, err)
		}
		machines = append(machines, k3s.Machine{Name: n.Name, Host: h, Service: n.Service})
	}
	return slices.Clip(machines[:len(in.Servers)]), machines[len(in.Servers):], closeAll, nil
}
