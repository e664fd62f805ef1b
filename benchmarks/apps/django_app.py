from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import JsonResponse
from django.urls import path

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="for the benchmark")
urlpatterns = [path("", lambda request: JsonResponse({"message": "Hello, world!"}))]
asgi = get_asgi_application()
