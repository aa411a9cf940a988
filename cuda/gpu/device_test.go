package gpu

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tensorferry/tensorferry/cuda"
	"github.com/tensorferry/tensorferry/native/fake"
)

func TestInfo(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	info := openDevice(t).Info()
	t.Logf("%+v", info)
	require.Equal(t, cuda.KindCUDA, info.Kind)
	require.NotEmpty(t, info.Name)
	require.Regexp(t, `^(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$`, info.UUID)
	require.Regexp(t, `^\d\d\.\d+$`, info.Driver)
	require.Greater(t, info.MemoryBytes, int64(1<<30))
	require.True(t, info.MaxPCIe.Width > 0 || len(info.Warnings) > 0, "a missing link needs a warning")
}

func TestOpenSaysWhyThereIsNoGPU(t *testing.T) {
	fail := func(symbol string, nth, code int) fake.Options {
		return fake.Options{Fail: []fake.Failure{{Symbol: symbol, Nth: nth, Code: code}}}
	}
	stub := fake.Options{Fail: []fake.Failure{{Symbol: "cuInit", Code: 34}, {Symbol: "cuGetErrorName", Code: 34}}}
	for name, c := range map[string]struct {
		opts    fake.Options
		ordinal int
		want    string
	}{
		"old driver": {fake.Options{Flavour: fake.CUDA11_2}, 0, `too old: libcuda.so.1 lacks cuDeviceGetUuid_v2`},
		"stub":       {stub, 0, `toolkit's stub.*\(cuInit: CUDA error 34\)`},
		"no device":  {fake.Options{Devices: fake.NoDevices}, 0, `sees no GPU.*CUDA_ERROR_NO_DEVICE`},
		"mismatch":   {fail("cuInit", 0, 803), 0, `kernel module differ in version`},
		"other":      {fail("cuInit", 0, 999), 0, `could not start.*CUDA_ERROR_UNKNOWN`},
		"too high":   {fake.Options{Devices: 2}, 2, `no GPU 2: the driver sees 2,`},
		"negative":   {fake.Options{}, -1, `no GPU -1`},
		"exclusive":  {fail("cuDevicePrimaryCtxRetain", 0, 46), 0, `compute mode`},
		"no stream":  {fail("cuStreamCreate", 3, outOfMemory), 0, `cuStreamCreate: CUDA_ERROR_OUT_OF_MEMORY`},
	} {
		t.Run(name, func(t *testing.T) {
			if !fake.Rerun(t, c.opts) {
				return
			}
			d, err := Open(c.ordinal)
			require.Nil(t, d)
			require.Error(t, err)
			require.Regexp(t, c.want, err.Error())
			if name == "no stream" {
				require.Equal(t, 2, fake.Calls(t, "cuStreamDestroy_v2"))
				require.Equal(t, 1, fake.Calls(t, "cuDevicePrimaryCtxRelease_v2"))
			}
		})
	}
}

func TestOpenWithoutALibrary(t *testing.T) {
	// The loader stops at the first file of that name, so an empty one hides
	// any driver that this machine has.
	const variable = "TEST_BROKEN_LIBRARY_DIR"
	dir := os.Getenv(variable)
	if dir == "" {
		dir = t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, "libcuda.so.1"), nil, 0o600))
		self, err := os.Executable()
		require.NoError(t, err)
		cmd := exec.Command(self, "-test.v", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+dir, "GORACE=atexit_sleep_ms=0",
			"LD_LIBRARY_PATH="+dir+":"+os.Getenv("LD_LIBRARY_PATH"))
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
		require.Contains(t, string(out), "--- PASS")
		return
	}
	_, err := Open(0)
	require.ErrorContains(t, err, "no NVIDIA driver could be loaded: "+filepath.Join(dir, "libcuda.so.1"))
}

func TestTwoGPUs(t *testing.T) {
	if !fake.Rerun(t, fake.Options{Devices: 2}) {
		return
	}
	first := openDevice(t)
	second, err := Open(1)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, second.Close()) })
	require.Equal(t, 1, second.Info().Ordinal)
	require.NotEqual(t, first.Info().UUID, second.Info().UUID)
	for _, d := range []*Device{first, second, first} {
		roundTrip(t, d, 4, 100)
	}
}

func TestAllocFailureNamesTheSize(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	d := openDevice(t)
	_, err := d.Alloc(1 << 42)
	require.ErrorContains(t, err, "4398046511104 bytes of device memory: cuMemAlloc_v2: CUDA_ERROR_OUT_OF_MEMORY")
	_, err = d.Alloc(-1)
	require.ErrorContains(t, err, "must be positive")
	roundTrip(t, d, 4, 100)
}

func TestCloseSparesOtherUsersOfTheContext(t *testing.T) {
	if !fake.OnDevice(t) {
		return
	}
	other := openDevice(t)
	data := random(4096)
	device, host := upload(t, other, data), mapped(t, len(data))

	d := openDevice(t)
	require.NoError(t, d.Register(host))
	require.NoError(t, d.Close())
	require.ErrorIs(t, d.ToHost([]cuda.Copy{{Host: host, Device: device}}), errClosed)

	require.NoError(t, other.Register(host), "Close has unregistered it")
	require.NoError(t, other.ToHost([]cuda.Copy{{Host: host, Device: device}}))
	require.NoError(t, other.Unregister(host))
	sameBytes(t, data, host)
}

func TestCloseGivesEverythingBack(t *testing.T) {
	if !fake.Rerun(t, fake.Options{}) {
		return
	}
	d := openDevice(t)
	require.NoError(t, d.Register(mapped(t, 4096)))
	require.NoError(t, d.Tune("all"))
	_, err := d.Record(0)
	require.NoError(t, err)
	require.NoError(t, d.Close())
	for take, give := range map[string]string{
		"cuDevicePrimaryCtxRetain": "cuDevicePrimaryCtxRelease_v2",
		"cuCtxPushCurrent_v2":      "cuCtxPopCurrent_v2",
		"cuMemAlloc_v2":            "cuMemFree_v2",
		"cuMemHostAlloc":           "cuMemFreeHost",
		"cuModuleLoadData":         "cuModuleUnload",
		"cuStreamCreate":           "cuStreamDestroy_v2",
		"cuEventCreate":            "cuEventDestroy_v2",
		"cuMemHostRegister_v2":     "cuMemHostUnregister",
	} {
		require.Positive(t, fake.Calls(t, take), take)
		require.Equal(t, fake.Calls(t, take), fake.Calls(t, give), give)
	}
}
