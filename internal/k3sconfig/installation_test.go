package k3sconfig

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/quorate-go/quorate/internal/testing/testutil"
	"github.com/quorate-go/quorate/upgrade"
	"github.com/quorate-go/quorate/upgrade/host"
)

// fileHost is a machine that has only the given files.
type fileHost struct {
	host.Host
	files fstest.MapFS
}

func newFileHost(contents map[string]string) fileHost {
	h := fileHost{files: fstest.MapFS{}}
	for name, content := range contents {
		h.files[name[1:]] = &fstest.MapFile{Data: []byte(content)}
	}
	return h
}

func (h fileHost) Open(_ context.Context, name string) (io.ReadCloser, error) {
	return h.files.Open(strings.TrimPrefix(name, "/"))
}

func (h fileHost) ReadDir(_ context.Context, name string) (files []host.File, err error) {
	entries, err := fs.ReadDir(h.files, strings.TrimPrefix(name, "/"))
	for _, entry := range entries {
		files = append(files, host.File{Name: entry.Name(), Mode: entry.Type()})
	}
	return files, err
}

const (
	unitPath      = "/etc/systemd/system/k3s.service"
	configPath    = "/etc/rancher/k3s/config.yaml"
	installerUnit = "[Service]\nEnvironmentFile=-/etc/default/%N\nEnvironmentFile=-/etc/systemd/system/k3s.service.env\n" +
		"ExecStartPre=-/sbin/modprobe overlay\nExecStart=/opt/bin/k3s \\\n    server \\\n"
)

func TestLoad_AppliesPrecedence(t *testing.T) {
	for name, c := range map[string]struct {
		files    map[string]string
		expected string
	}{
		"token file of the server": {map[string]string{"/var/lib/rancher/k3s/server/token": "written\n"}, "written"},
		"data directory":           {map[string]string{configPath: "d: /data", "/data/server/token": "moved"}, "moved"},
		"later environment file": {
			map[string]string{"/etc/default/k3s": "K3S_TOKEN=first", unitPath + ".env": "# comment\r\nK3S_TOKEN='a b\\c'\r\n"}, `a b\c`,
		},
		"double quotes":          {map[string]string{unitPath + ".env": `K3S_TOKEN="a\"b\$c"`}, `a"b$c`},
		"systemd ignores export": {map[string]string{"/etc/default/k3s": "K3S_TOKEN=it's\nexport K3S_TOKEN=ignored"}, "it's"},
		"file over variable":     {map[string]string{unitPath + ".env": "K3S_TOKEN=variable", configPath: "\ufefftoken: 12345\r\n"}, "12345"},
		"drop-ins by name": {map[string]string{
			configPath + ".d/b.YML": "token: b", configPath + ".d/a.yaml": "token: a", configPath + ".d/c.yaml.bak": "token: c",
		}, "b"},
		"flag over file": {map[string]string{configPath: "token: file", unitPath: installerUnit + "\t'-t' \\\n\t'-x%%$$' \\\n\n"}, "-x%$"},
		"token-file over token": {
			map[string]string{unitPath + ".env": "K3S_TOKEN_FILE=/secret", "/secret": " file\n", configPath: "token: flag"}, "file",
		},
		"variable over --config": {map[string]string{
			unitPath: installerUnit + "-c /flag.yaml", unitPath + ".env": "K3S_CONFIG_FILE=/variable.yaml",
			"/flag.yaml": "token: flag", "/variable.yaml": "token: variable",
		}, "variable"},
		"unit drop-in": {map[string]string{
			unitPath + ".d/override.conf": "[Service]\nEnvironment=\"ARGS=--debug --token x\"\nExecStart=\nExecStart=/opt/bin/k3s server $ARGS",
		}, "x"},
		"OpenRC": {map[string]string{
			unitPath: "", "/etc/init.d/k3s": "command=\"/opt/bin/k3s\"\ncommand_args=\"server \\\n\t'--debug' \\\n    >>/var/log/k3s.log 2>&1\"\n",
			"/etc/rancher/k3s/k3s.env": "export K3S_TOKEN='exported'",
		}, "exported"},
	} {
		if _, isSet := c.files[unitPath]; !isSet {
			c.files[unitPath] = installerUnit
		}
		h := newFileHost(c.files)
		installation, err := Load(t.Context(), h, "", Server)
		if err != nil || installation == nil {
			t.Errorf("%s: Load() = %v, %v", name, installation, err)
			continue
		}
		token, _, err := installation.ReadToken(t.Context(), h)
		testutil.NoError(t, err)
		testutil.ExpectEqual(t, name, []string{"k3s", "/opt/bin/k3s", c.expected},
			[]string{installation.Service, installation.Path, token})
	}
}

func TestLoad_MergesListsAndAppliesDefaults(t *testing.T) {
	installation, err := Load(t.Context(), newFileHost(map[string]string{
		unitPath: installerUnit + "--kubelet-arg --v=4 --disable-agent", configPath: "kubelet-arg: [dropped=1]",
		configPath + ".d/1.yaml": "kubelet-arg: max-pods=5\nservice-cidr: fd00::/112,10.43.0.0/16",
		configPath + ".d/2.yaml": "kubelet-arg+: [feature-gates+=A=true, enable-server]",
	}), "k3s.service", Server)
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "arguments", []string{"--max-pods=5", "--feature-gates=A=true", "--enable-server=true", "--v=4"},
		installation.ListComponentArgs("kubelet-arg"))
	testutil.ExpectEqual(t, "defaults", []any{"[::1]:6443", "[::1]:2379", "/etc/rancher/k3s/k3s.yaml", false},
		[]any{installation.APIServerAddress(), installation.EtcdAddress(), installation.KubeconfigPath(), installation.HasNode()})
}

func TestLoad_SelectsService(t *testing.T) {
	const directory = "/usr/lib/systemd/system/"
	files := map[string]string{
		directory + "rke2-server.service": "ExecStart=/usr/bin/rke2 server", directory + "rke2-agent.service": "ExecStart=/usr/bin/rke2 agent",
	}
	agent, err := Load(t.Context(), newFileHost(files), "", Agent)
	testutil.NoError(t, err)
	testutil.ExpectEqual(t, "agent", []string{"rke2-agent", "/var/lib/rancher/rke2"}, []string{agent.Service, agent.DataDir})
	if enabled, err := Load(t.Context(), newFileHost(files), "", ""); enabled != nil || err != nil {
		t.Errorf("Load() = %v, %v, expected no enabled service", enabled, err)
	}
	files[unitPath] = installerUnit
	if _, err := Load(t.Context(), newFileHost(files), "", Server); !errors.Is(err, upgrade.ReasonBadInput) {
		t.Errorf("Load() with two servers = %v, expected BadInput", err)
	}
	files["/etc/systemd/system/multi-user.target.wants/k3s.service"] = installerUnit
	testutil.ExpectEqual(t, "enabled service", "k3s", testutil.Must(Load(t.Context(), newFileHost(files), "", Server)).Service)
}

func TestLoad_DoesNotQuoteInvalidFile(t *testing.T) {
	_, err := Load(t.Context(), newFileHost(map[string]string{unitPath: installerUnit, configPath: "\nhunter2"}), "", Server)
	if !errors.Is(err, upgrade.ReasonBadInput) || strings.Contains(err.Error(), "hunter") || !strings.Contains(err.Error(), "line 2") {
		t.Errorf("Load() = %v, expected BadInput with the line and without the content", err)
	}
}

func FuzzLoad(f *testing.F) {
	f.Add(installerUnit+"'--token=a' ${B}", "K3S_TOKEN=\"a", "token+: [a]")
	f.Fuzz(func(t *testing.T, unit, environment, config string) {
		h := newFileHost(map[string]string{unitPath: unit, unitPath + ".env": environment, configPath: config})
		if installation, _ := Load(t.Context(), h, "", Server); installation != nil && !strings.HasPrefix(installation.DataDir, "/") {
			t.Errorf("DataDir = %q, expected an absolute path", installation.DataDir)
		}
	})
}
